#pragma once

#include "octavo/tensor.h"

struct CUstream_st;

namespace octavo::ops::cuda::sm90 {

/// Stands for x × weightsᵀ × the scales that are present. `x` and `weights` have one type.
struct Factors {
  TensorView x;
  TensorView weights;
  const float* token_scales;
  const float* weight_scales;
  float scale;
  TensorView next_weights;  ///< optional: worth bringing into L2 while `x` is awaited
};

}  // namespace octavo::ops::cuda::sm90
