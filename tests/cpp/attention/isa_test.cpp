// OCTAVO_CUDA_ISA, which makes one GPU run the kernels of another.

#include <gmock/gmock.h>

#include <cstdlib>
#include <numeric>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class ForcedIsa : public Conformance {
 protected:
  void TearDown() override { setenv(variable, before_.c_str(), 1); }

  Attention make(const char* isa, const Case& c) const {
    setenv(variable, isa, 1);
    return make_attention({.device = driver().device(),
                           .dtype = c.cache,
                           .page_size = c.page_size,
                           .num_kv_heads = c.kv_heads,
                           .head_dim = c.head_dim},
                          c.options());
  }

 private:
  static constexpr const char* variable = "OCTAVO_CUDA_ISA";
  /// Empty means the same as unset.
  std::string before_ = std::getenv(variable) == nullptr ? "" : std::getenv(variable);
};

INSTANTIATE_TEST_SUITE_P(, ForcedIsa, testing::Values("cuda"),
                         [](const auto& test) { return test.param; });

/// Enough short decodes to give every thread block some.
Plan plan_many_decodes(Attention attention) {
  constexpr int requests = 4000;
  std::vector<std::int32_t> offsets(requests + 1);
  std::iota(offsets.begin(), offsets.end(), 0);
  const std::vector<std::int32_t> lengths(requests, 1);
  const std::vector<std::int32_t> page_ids(requests, 0);
  return attention.plan({offsets, lengths, offsets, page_ids});
}

TEST_P(ForcedIsa, SmallMultiprocessorsRunTwoBlocksUnlessRowsTakeAKibibyte) {
  const int two_blocks = plan_many_decodes(make("mma", {.heads = 2, .kv_heads = 1})).workers;
  for (const DType cache : cache_formats) {
    for (const int head_dim : {64, 128, 256, 512}) {
      SCOPED_TRACE(concat(cache, ", head size ", head_dim));
      const Case c{.heads = 2, .kv_heads = 1, .head_dim = head_dim, .cache = cache};
      const Plan small = plan_many_decodes(make("mma-100k", c));
      const int expected = head_dim * size_of(cache) < 1024 ? two_blocks : two_blocks / 2;
      EXPECT_THAT(small.kernels, HasSubstr("100 KiB"));
      // A plan may leave its last few blocks idle.
      EXPECT_NEAR(small.workers, expected, expected / 10.0);
    }
  }
}

TEST_P(ForcedIsa, LongAndShortRingsRunInOneProcess) {
  const Case c{.requests = {{1, 900}, {70, 400}}, .head_dim = 128};
  const Problem problem(driver(), c);
  const Result expected = reference_result(c);
  std::array both = {make("mma", c), make("mma-100k", c)};
  for (Attention& attention : both) {
    problem.plan(attention);
    problem.run(attention);
    EXPECT_TRUE(is_close(c, problem.take_result(), expected));
  }
}

TEST_P(ForcedIsa, WgmmaRefusesHeadsOf512) {
  EXPECT_THAT([&] { make("wgmma", {.head_dim = 512}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("head_dim is 512")));
}

TEST_P(ForcedIsa, AnUnknownNameIsRefused) {
  EXPECT_THAT([&] { make("wmma", {}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("must be mma, mma-100k or wgmma")));
}

}  // namespace
}  // namespace octavo::attention::test
