#include <gmock/gmock.h>

#include <vector>

#include "ops/seat_updates.h"

namespace octavo::ops {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Tokens = std::vector<std::int32_t>;

Tokens drafts_after(const Tokens& tokens, NgramRule rule, int ring_size = 32) {
  Tokens ring(ring_size);
  const History history(ring.data(), ring_size);
  const auto length = static_cast<int>(tokens.size());
  for (int i = 0; i < length; ++i) history[i] = tokens[i];
  const int next = find_ngram(LoneThread{}, history, length, rule);
  Tokens drafts;
  for (int i = 0; i < 3 && next > 0; ++i) drafts.push_back(ngram_draft(history, length, next, i));
  return drafts;
}

TEST(Ngram, TheLongestMatchWinsAndThenTheLatest) {
  const Tokens tokens = {1, 2, 3, 10, 11, 12, 2, 3, 20, 21, 22, 1, 2, 3};
  EXPECT_THAT(drafts_after(tokens, {1, 5}), ElementsAre(10, 11, 12));
  EXPECT_THAT(drafts_after(tokens, {1, 2}), ElementsAre(20, 21, 22));
  EXPECT_THAT(drafts_after(tokens, {4, 5}), IsEmpty());
  EXPECT_THAT(drafts_after({7}, {1, 1}), IsEmpty());
}

TEST(Ngram, DraftsRepeatWhereTheyReachTheEnd) {
  EXPECT_THAT(drafts_after({9, 4, 5, 4, 5}, {2, 2}), ElementsAre(4, 5, 4));
}

TEST(Ngram, OnlyTheRingIsSearched) {
  const Tokens tokens = {1, 2, 3, 4, 5, 6, 7, 8, 1, 2};
  EXPECT_THAT(drafts_after(tokens, {2, 2}, 16), ElementsAre(3, 4, 5));
  EXPECT_THAT(drafts_after(tokens, {1, 2}, 8), IsEmpty());
  EXPECT_THAT(drafts_after({0, 0, 1, 2, 3, 4, 5, 6, 1, 2}, {2, 9}, 8), ElementsAre(3, 4, 5));
}

}  // namespace
}  // namespace octavo::ops
