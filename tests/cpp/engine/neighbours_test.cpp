#include "engine/neighbours.h"

#include <gmock/gmock.h>

#include <memory>
#include <numeric>
#include <utility>

namespace octavo::engine {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::Ne;

Chunk chunk_with(std::vector<PageId> pages, bool is_decode = true) {
  auto request = std::make_shared<Request>(Submission{.prompt = {1}}, RequestLimits{9, 99, 99});
  request->cache.tables = {{std::move(pages)}};
  return {.request = request, .is_decode = is_decode, .begin = 9, .end = 10};
}

TEST(Neighbours, DecodesThatSharePagesLieSideBySide) {
  const Step step{.chunks = {chunk_with({1, 2, 3, 9}), chunk_with({4, 5}), chunk_with({1, 2, 7}),
                             chunk_with({1, 2, 3}, /*is_decode=*/false), chunk_with({1, 2, 3, 8}),
                             chunk_with({4, 6})}};
  EXPECT_THAT(line_up(step, {.paged = {{}}}),
              ElementsAre(FieldsAre(4, 0), FieldsAre(0, 3), FieldsAre(2, 2), FieldsAre(1, 0),
                          FieldsAre(5, 1), FieldsAre(3, 0)));
}

TEST(Neighbours, APrefixOfAnyLengthIsFound) {
  std::vector<PageId> pages(70);
  std::iota(pages.begin(), pages.end(), 0);
  for (int common = 0; common <= std::ssize(pages); ++common) {
    const std::vector<PageId> prefix(pages.begin(), pages.begin() + common);
    std::vector<PageId> branch = prefix;
    branch.insert(branch.end(), {100, 101, 102});
    const Step step{.chunks = {chunk_with(branch), chunk_with(prefix), chunk_with(prefix)}};
    EXPECT_THAT(line_up(step, {.paged = {{}}}),
                ElementsAre(FieldsAre(Ne(0), 0), FieldsAre(Ne(0), common), FieldsAre(0, common)));
  }
}

TEST(Neighbours, WindowsShareNothing) {
  const Step step{.chunks = {chunk_with({1, 3}), chunk_with({1, 2})}};
  EXPECT_THAT(line_up(step, {.paged = {{.window = 20}}}),
              ElementsAre(FieldsAre(0, 0), FieldsAre(1, 0)));
}

}  // namespace
}  // namespace octavo::engine
