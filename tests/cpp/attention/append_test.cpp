// `append`, checked on every byte of the pool against the host's codec.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "attention/conformance.h"
#include "core/codec.h"

namespace octavo::attention::test {
namespace {

constexpr int kv_heads = 3;
constexpr int page_size = 3;
constexpr int untouched = 0x55;  ///< an ordinary number in every format

struct Write {
  DType source = DType::bf16;
  DType cache = DType::e4m3;
  int head_dim = 64;
  Layout layout = Layout::nhd;
  float k_scale = 1;
  float v_scale = 1;
  bool per_head_scales = false;
  std::vector<std::int64_t> slots = {7, 0, -1, 14, 3, -(std::int64_t{1} << 40), 2};
  int num_pages = 5;
  Fill k = normal(2);
  Fill v = normal(3);
};

std::vector<float> widen(const TensorView& dense) {
  std::vector<float> values(dense.elements());
  convert(dense.data, dense.dtype, values.data(), DType::f32, dense.elements());
  return values;
}

/// What `append` is defined to do with one of K and V, all on the host.
void quantise(const TensorView& rows, const std::vector<std::int64_t>& slots, const Scale& scale,
              const TensorView& stored) {
  for (int token = 0; token < std::ssize(slots); ++token) {
    const std::int64_t slot = slots[token];
    if (slot < 0 || slot >= stored.shape[0] * page_size) continue;
    for (int head = 0; head < kv_heads; ++head) {
      const float divisor =
          scale.value * (scale.per_head ? *scale.per_head.slice(0, head, 1).as<float>() : 1.0F);
      const std::vector<float> row = widen(rows.select(0, token).select(0, head));
      fill_row(stored.select(0, slot / page_size).select(0, slot % page_size).select(0, head),
               [&](const Element& e) { return row[e.channel] / divisor; }, {});
    }
  }
}

KvCache scaled_cache(const Write& write, const TensorView& pool, const TensorView& scales) {
  KvCache cache = cache_in(pool, write.layout);
  cache.k_scale = {write.k_scale, write.per_head_scales ? scales.select(1, 0) : TensorView{}};
  cache.v_scale = {write.v_scale, write.per_head_scales ? scales.select(1, 1) : TensorView{}};
  return cache;
}

/// Appends from slices of a fused QKV tensor, by strided slots.
testing::AssertionResult stores_as_defined(const device::Driver& driver, const Write& write) {
  const std::int64_t tokens = std::ssize(write.slots);
  const Mirror fused(driver, write.source, {tokens, 3, kv_heads, write.head_dim});
  const Mirror slots(driver, DType::i64, {tokens, 2});
  const Mirror scales(driver, DType::f32, {kv_heads, 2});
  for (int token = 0; token < tokens; ++token) {
    slots.host.as<std::int64_t>()[2 * token] = write.slots[token];
    for (int head = 0; head < kv_heads; ++head) {
      const TensorView qkv = fused.host.select(0, token).select(1, head);
      fill_row(qkv.select(0, 1), write.k, {0, token, head, 0});
      fill_row(qkv.select(0, 2), write.v, {0, token, head, 0});
    }
  }
  for (int i = 0; i < 2 * kv_heads; ++i) scales.host.as<float>()[i] = 0.3F * float(i + 1);

  const auto host = device::open(Device::cpu());
  const CacheSpec spec{{}, write.cache, write.num_pages, page_size, kv_heads, write.head_dim};
  const Mirror pool = make_pool(driver, spec, write.layout);
  const Mirror expected = make_pool(*host, spec, write.layout);
  for (const Mirror* m : {&pool, &expected}) std::memset(m->host.data, untouched, m->host.bytes());
  for (const Mirror* m : {&pool, &fused, &slots, &scales}) m->upload();

  append(scaled_cache(write, pool.resident, scales.resident), fused.resident.select(1, 1),
         fused.resident.select(1, 2), slots.resident.select(1, 0));
  pool.download();

  const KvCache defined = scaled_cache(write, expected.host, scales.host);
  quantise(fused.host.select(1, 1), write.slots, defined.k_scale, defined.k);
  quantise(fused.host.select(1, 2), write.slots, defined.v_scale, defined.v);
  const std::vector<float> got = widen(pool.host);
  const std::vector<float> want = widen(expected.host);
  for (std::size_t i = 0; i < want.size(); ++i) {
    // Widening keeps every bit; a NaN may have any of its codes.
    const bool same = std::isnan(want[i]) ? std::isnan(got[i])
                                          : std::bit_cast<std::uint32_t>(got[i]) ==
                                                std::bit_cast<std::uint32_t>(want[i]);
    if (same) continue;
    return testing::AssertionFailure() << write.source << " to " << write.cache << ": element " << i
                                       << " is " << got[i] << ", not " << want[i];
  }
  return testing::AssertionSuccess();
}

/// Every code of `cache` (for 16 bits, a spread of them), the ties between neighbours, the floats
/// next to each tie, and what lies beyond the format's range.
std::vector<float> rounding_cases(DType cache) {
  using Float = std::numeric_limits<float>;
  std::vector<float> values = {
      Float::infinity(), Float::max(), Float::quiet_NaN(), 1e-30F, 464, 480, 61440, 65520, 1e9F};
  const int codes = size_of(cache) == 1 ? 0x7f : 0x7fff;
  for (int code = 0; code < codes; code += size_of(cache) == 1 ? 1 : 131) {
    std::array<float, 2> pair{};
    for (const int next : {0, 1}) {
      const int bits = code + next;  // little-endian: its first bytes are the code
      convert(&bits, cache, &pair[next], DType::f32, 1);
    }
    const float tie = pair[0] / 2 + pair[1] / 2;
    values.insert(values.end(),
                  {pair[0], tie, std::nextafter(tie, 0.0F), std::nextafter(tie, Float::max())});
  }
  return values;
}

// The reference has no `append` of its own.
using Append = Conformance;
using SanitizeAppend = Conformance;
INSTANTIATE_TEST_SUITE_P(, Append, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });
INSTANTIATE_TEST_SUITE_P(, SanitizeAppend, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(SanitizeAppend, EverySourceTypeWithEveryFormat) {
  for (const DType source : {DType::bf16, DType::f16, DType::f32}) {
    for (const DType cache : cache_formats) {
      EXPECT_TRUE(stores_as_defined(driver(), {.source = source, .cache = cache}));
    }
  }
}

TEST_P(Append, RoundsToNearestEvenSaturatesAndKeepsNan) {
  for (const DType cache : cache_formats) {
    const std::vector<float> values = rounding_cases(cache);
    const auto value = [&](const Element& e) {
      return values[((e.token * kv_heads + e.head) * 64 + e.channel) % values.size()];
    };
    EXPECT_TRUE(stores_as_defined(driver(), {.source = DType::f32,
                                             .cache = cache,
                                             .slots = {0, 1, 2, 3, 4, 5},
                                             .k = value,
                                             .v = [&](const Element& e) { return -value(e); }}));
  }
}

TEST_P(Append, DividesByTheScales) {
  for (const DType cache : cache_formats) {
    for (const bool per_head : {false, true}) {
      EXPECT_TRUE(stores_as_defined(
          driver(),
          {.cache = cache, .k_scale = 0.25F, .v_scale = 0.003F, .per_head_scales = per_head}));
    }
  }
}

TEST_P(Append, FollowsTheCachesStrides) {
  for (const Layout layout : {Layout::nhd, Layout::hnd, Layout::interleaved, Layout::paired}) {
    for (const int head_dim : {16, 80, 128, 256, 512}) {
      EXPECT_TRUE(stores_as_defined(driver(), {.head_dim = head_dim, .layout = layout}));
    }
  }
}

TEST_P(Append, ManyTokensOrNone) {
  Write write{.slots = {}, .num_pages = 400};
  EXPECT_TRUE(stores_as_defined(driver(), write));
  for (int token = 0; token < 1100; ++token) write.slots.push_back(token * 7 % 1200);
  EXPECT_TRUE(stores_as_defined(driver(), write));
}

TEST_P(Append, SlotPastTheEndIsNeverWritten) {
  const Write write{.slots = {1, 15, std::int64_t{1} << 32, 14}};
  if (on_gpu()) {
    EXPECT_TRUE(stores_as_defined(driver(), write));
  } else {
    EXPECT_THROW(stores_as_defined(driver(), write), InvalidArgument);
  }
}

}  // namespace
}  // namespace octavo::attention::test
