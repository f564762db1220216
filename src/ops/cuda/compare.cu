// How far two rows of logits are apart.

#include "device/cuda/runtime.h"
#include "ops/comparison.h"
#include "ops/cuda/logit_row.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int threads = sampler_threads;

/// A block for each row.
__global__ void __launch_bounds__(threads)
    compare_kernel(const float* reference, const float* logits, const std::int32_t* targets,
                   int vocabulary, Comparison* out) {
  reference += std::int64_t{blockIdx.x} * vocabulary;
  logits += std::int64_t{blockIdx.x} * vocabulary;
  RowPair pair{.reference_top = LogitRow(reference, vocabulary).largest().token(),
               .top = LogitRow(logits, vocabulary).largest().token()};
  for (int i = static_cast<int>(threadIdx.x); i < vocabulary; i += threads) {
    const float expected = reference[i] - reference[pair.reference_top];
    const float found = logits[i] - logits[pair.top];
    pair.reference_mass += expf(expected);
    pair.mass += expf(found);
    pair.gap += expf(expected) * (expected - found);
  }
  pair.reference_mass = reduce_block(pair.reference_mass, Sum{});
  pair.mass = reduce_block(pair.mass, Sum{});
  pair.gap = reduce_block(pair.gap, Sum{});
  if (threadIdx.x == 0) out[blockIdx.x] = pair.conclude(logits, targets[blockIdx.x]);
}

}  // namespace
}  // namespace octavo::ops::cuda

void octavo::ops::compare_on_cuda(const TensorView& reference, const TensorView& logits,
                                  const TensorView& targets, Comparison* out, Stream stream) {
  using namespace cuda;
  if (logits.shape[0] == 0) return;
  const DeviceScope scope(logits.device.index);
  compare_kernel<<<static_cast<unsigned>(logits.shape[0]), threads, 0, native(stream)>>>(
      reference.as<float>(), logits.as<float>(), targets.as<std::int32_t>(),
      static_cast<int>(logits.shape[1]), out);
  check(cudaGetLastError(), "ops.compare");
}
