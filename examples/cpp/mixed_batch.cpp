// A prompt chunk and a decode in one call, over a paged FP8 cache in host memory. On a GPU, the
// views hold device pointers and `Device::cuda()`, and the queries are BF16 or FP16.

#include <octavo/attention.h>

#include <cstdint>
#include <iostream>
#include <vector>

int main() try {
  using octavo::DType;
  using octavo::TensorView;
  namespace attention = octavo::attention;
  constexpr auto cpu = octavo::Device::cpu();
  constexpr int pages = 4, page_size = 2, kv_heads = 1, heads = 2, head_dim = 64;

  std::vector<std::uint8_t> bytes(2 * pages * page_size * kv_heads * head_dim);
  const auto pool =
      TensorView::dense(bytes.data(), DType::e4m3, cpu, {2, pages, page_size, kv_heads, head_dim});
  const octavo::KvCache cache{.k = pool.select(0, 0), .v = pool.select(0, 1)};

  // Request 0 has the values 1, 2, 3 on pages 3 and 0. Request 1 has 9 and 10 on page 2.
  std::vector<std::int64_t> slots = {6, 7, 0, 4, 5};
  std::vector<float> values;
  for (const float value : {1.0F, 2.0F, 3.0F, 9.0F, 10.0F}) {
    values.insert(values.end(), head_dim, value);
  }
  const auto rows = TensorView::dense(values.data(), DType::f32, cpu, {5, kv_heads, head_dim});
  attention::append(cache, rows, rows, TensorView::dense(slots.data(), DType::i64, cpu, {5}));

  // Request 0 is a chunk of three tokens, and request 1 decodes its second.
  const std::vector<std::int32_t> query_offsets = {0, 3, 4}, kv_lengths = {3, 2};
  const std::vector<std::int32_t> page_offsets = {0, 2, 3}, page_ids = {3, 0, 2};
  attention::Attention layer(cache.spec(), {.num_heads = heads});
  std::cout << layer.plan({query_offsets, kv_lengths, page_offsets, page_ids}) << '\n';

  // With queries of zero, each token gets the mean of the values that it may see.
  std::vector<float> q(4 * heads * head_dim), out(q.size());
  layer.run(TensorView::dense(q.data(), DType::f32, cpu, {4, heads, head_dim}), cache,
            TensorView::dense(out.data(), DType::f32, cpu, {4, heads, head_dim}));
  for (int token = 0; token < 4; ++token) {
    std::cout << "token " << token << " averages to " << out[token * heads * head_dim] << '\n';
  }
} catch (const octavo::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
