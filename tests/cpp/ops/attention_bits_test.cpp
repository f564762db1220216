// On the CPU, a row of attention has the same bits however its request is cut up.

#include <bit>
#include <numeric>

#include "core/check.h"
#include "octavo/attention.h"
#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

constexpr int keys = 1100;   // three segments
constexpr int tokens = 100;  // the last ones, which cross into the third
constexpr int heads = 3;

struct Cut {
  int chunk;
  int threads;
  int page_size;
};

class AttentionBits : public OpsTest {
 protected:
  /// Every output's bits, then every LSE's.
  std::vector<std::uint32_t> attend(DType format, int head_dim, int window, Cut cut) {
    const Shape pool = {keys / cut.page_size, cut.page_size, 1, head_dim};
    const KvCache cache = {.k = tensor(random_values(keys * head_dim, format, 1), format, pool),
                           .v = tensor(random_values(keys * head_dim, format, 2), format, pool)};
    // The last token's value is NaN, which no token before it may feel.
    std::fill_n(cache.v.as<std::uint8_t>() + (keys - 1) * head_dim * size_of(format), 2, 0xff);
    const Shape rows = {tokens, heads, head_dim};
    const TensorView q =
        tensor(random_values(tokens * heads * head_dim, DType::f32, 3), DType::f32, rows);
    const TensorView out = blank(DType::f32, rows);
    const TensorView lse = blank(DType::f32, {tokens, heads});
    std::vector<std::int32_t> pages(keys / cut.page_size);
    std::iota(pages.begin(), pages.end(), 0);

    const ThreadCount scope(cut.threads);
    attention::Attention attention(cache.spec(), {.num_heads = heads, .window = window});
    for (int first = 0; first < tokens; first += cut.chunk) {
      const int count = std::min(cut.chunk, tokens - first);
      attention.plan({.query_offsets = std::vector{0, count},
                      .kv_lengths = std::vector{keys - tokens + first + count},
                      .page_offsets = std::vector{0, keys / cut.page_size},
                      .page_ids = pages});
      attention.run(q.slice(0, first, count), cache, out.slice(0, first, count),
                    {.lse = lse.slice(0, first, count)});
    }

    std::vector<std::uint32_t> bits;
    for (const TensorView& result : {out.slice(0, 0, tokens - 1), lse}) {
      for (const float value : read(result)) bits.push_back(std::bit_cast<std::uint32_t>(value));
    }
    return bits;
  }
};

TEST_P(AttentionBits, DependOnNeitherChunksNorThreadsNorPages) {
  for (const auto& [format, head_dim, window] : {std::tuple{DType::e4m3, 64, 0},
                                                 {weight_dtype(), 72, 0},
                                                 {DType::e5m2, 128, 600},
                                                 {weight_dtype(), 32, 5}}) {
    const auto alone =
        attend(format, head_dim, window, {.chunk = 1, .threads = 1, .page_size = 20});
    for (const Cut cut : {Cut{100, 1, 1}, {100, 3, 20}, {1, 2, 20}, {2, 1, 1100}, {7, 2, 11}}) {
      EXPECT_TRUE(attend(format, head_dim, window, cut) == alone) << concat(
          format, ", head_dim ", head_dim, ", chunks of ", cut.chunk, " on ", cut.threads);
    }
  }
}

OCTAVO_TEST_ON(AttentionBits, "cpu");

}  // namespace
}  // namespace octavo::ops::testing
