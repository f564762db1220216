// Merges states by their LSE, a row at a time.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "attention/backend.h"
#include "core/codec.h"
#include "device/cpu/threads.h"

namespace octavo::attention::cpu {
namespace {

template <class T>
void merge_row(const Merge& merge, std::int64_t token, std::int64_t head) {
  const auto at = [&](const TensorView& view) {
    return token * view.strides[0] + head * view.strides[1];
  };
  std::array<float, max_merged_states> weights;
  std::array<const T*, max_merged_states> values;
  int count = 0;
  float largest = std::numeric_limits<float>::lowest();
  for (const State& part : merge.parts) {
    const float lse = part.lse.as<float>()[at(part.lse)];
    if (lse == -std::numeric_limits<float>::infinity()) continue;
    largest = std::max(largest, lse);
    weights[count] = lse;
    values[count++] = part.out.as<T>() + at(part.out);
  }
  float total = 0;
  for (int i = 0; i < count; ++i) total += weights[i] = std::exp(weights[i] - largest);
  for (int i = 0; i < count; ++i) weights[i] /= total;

  const auto& [out, lse] = merge.merged;
  for (std::int64_t channel = 0; channel < out.shape[2]; ++channel) {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += weights[i] * static_cast<float>(values[i][channel]);
    out.as<T>()[at(out) + channel] = narrow_to<T>(sum);
  }
  if (lse) lse.as<float>()[at(lse)] = largest + std::log(total);
}

}  // namespace

void merge(const Merge& merge) {
  const TensorView& out = merge.merged.out;
  const std::int64_t tokens = out.shape[0];
  const std::int64_t heads = out.shape[1];
  const std::int64_t width = std::ssize(merge.parts) * out.shape[2];
  visit_float(out.dtype, [&]<class T>(T) {
    device::for_each_row(device::thread_count(), tokens * heads, width,
                         [&](std::int64_t row) { merge_row<T>(merge, row / heads, row % heads); });
  });
}

}  // namespace octavo::attention::cpu
