#include "model/rope.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/check.h"

namespace octavo::model {
namespace {

/// Angles are rounded to float32, as they were when the models were trained.
void write_rotation(const RopeSpec& rope, int position, float* cosines, float* sines) {
  const auto turning = static_cast<int>(rope.inverse_frequencies.size());
  for (int i = 0; i < turning; ++i) {
    const float angle = static_cast<float>(position) * rope.inverse_frequencies[i];
    cosines[i] = std::cos(angle) * rope.attention_factor;
    sines[i] = std::sin(angle) * rope.attention_factor;
  }
  std::fill(cosines + turning, cosines + rope.head_dim / 2, 1);
  std::fill(sines + turning, sines + rope.head_dim / 2, 0);
}

}  // namespace

int pair_distance(const RopeSpec& rope) {
  constexpr int block = ops::group_columns;
  const bool has_blocks =
      rope.head_dim > block && std::has_single_bit(static_cast<unsigned>(rope.head_dim));
  return (has_blocks && 2 * std::ssize(rope.inverse_frequencies) <= block ? block : rope.head_dim) /
         2;
}

std::vector<int> channel_order(const RopeSpec& rope) {
  const auto turning = static_cast<int>(rope.inverse_frequencies.size());
  const int half = pair_distance(rope);
  std::vector<int> order(rope.head_dim);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 0; i < turning; ++i) {
    order[i] = rope.is_interleaved ? 2 * i : i;
    order[half + i] = rope.is_interleaved ? 2 * i + 1 : turning + i;
  }
  for (int i = turning; i < half; ++i) {
    order[i] = turning + i;
    order[half + i] = half + i;
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

RopeTable::RopeTable(const RopeSpec& rope, const Rank& rank, int positions)
    : pair_distance(model::pair_distance(rope)) {
  require(positions <= rope.max_positions, "model: it has ", rope.max_positions, " positions, not ",
          positions);
  constexpr int slab = 4096;  // positions a copy, so that the host never holds the whole table
  rotations = device::Tensor(rank.driver, DType::f32, {positions, rope.head_dim});
  std::vector<float> values(std::size_t{slab} * rope.head_dim);
  for (int first = 0; first < positions; first += slab) {
    const int count = std::min(slab, positions - first);
    float* row = values.data();
    for (int position = first; position < first + count; ++position, row += rope.head_dim) {
      write_rotation(rope, position, row, row + rope.head_dim / 2);
    }
    rank.driver.copy(rotations.slice(0, first, count).data, values.data(),
                     (row - values.data()) * sizeof(float), rank.stream);
  }

  if (rope.query_scales.empty()) return;
  values.resize(positions);
  for (int i = 0; i < positions; ++i) values[i] = rope.query_scales[i / rope.query_scale_period];
  query_scales = device::Tensor(rank.driver, DType::f32, {positions});
  rank.driver.copy(query_scales.data, values.data(), query_scales.bytes(), rank.stream);
}

}  // namespace octavo::model
