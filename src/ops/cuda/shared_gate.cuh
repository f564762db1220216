#pragma once

#include "ops/activations.h"
#include "ops/cuda/activation.cuh"
#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda {

/// For the whole block: what multiplies the shared expert's output in a row of `result`. The block
/// need not have waited, since the tokens are as old as the routing: see `Groups`.
__device__ __forceinline__ float shared_weight(const Result& result, std::int64_t row) {
  const Mixture& mixture = result.mixture;
  if (mixture.shared_gate == nullptr) return 1;
  const auto octets = static_cast<unsigned>(result.elements.shape[1] / Octet::size);
  const uint4* token = static_cast<const uint4*>(mixture.tokens) + row * octets;
  float logit = 0;
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < octets; at += blockDim.x) {
    const Octet x = Octet::unpack(result.elements.dtype, __ldcg(token + at));
    const Octet gate = Octet::load(mixture.shared_gate, DType::f32, at * Octet::size);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) logit = fmaf(x[i], gate[i], logit);
  }
  return sigmoid(reduce_block(logit, Sum{}));
}

}  // namespace octavo::ops::cuda
