#pragma once

// What each of Octavo's own GEMM kernels is given.

#include <cstdint>

#include "ops/cuda/packed/layout.h"
#include "ops/routing.h"

struct CUstream_st;

namespace octavo::ops::cuda {

enum class Method : std::uint8_t {
  plain,         ///< 16-bit weights
  packed,        ///< weights in the tensor cores' own order, widened in registers for 16-bit input
  scaled_later,  ///< an FP8 GEMM of the bare codes, whose sums then get both sides' scales
  block_scaled,  ///< an FP8 GEMM that scales its sums after each group of columns
};

/// A matrix, or a stack of them, as kernels see it.
struct Weights {
  TensorView elements = {};  ///< [stacked rows, columns], or if they are packed, their codes' words
  int outputs = 0;           ///< the rows of each matrix
  Method method = Method::plain;
  /// For `block_scaled`: [blocks of stacked rows, `scale_stride`], one for each group of columns.
  /// For `scaled_later`: one for each stacked row.
  const float* scales = nullptr;
  std::int64_t scale_stride = 0;
  float factor = 1;  ///< multiplies the scales
  packed::Stack packed = {};
};

/// The rows of x that go to each matrix of a stack.
///
/// The first grouped GEMM after `route` waits for the previous kernel before it lets the next one
/// start. So before it waits, every later kernel may read the routing, and whatever else was queued
/// before that GEMM.
struct Groups {
  const RowGroup* list = nullptr;  ///< null for a single matrix, which takes all rows
  const std::int32_t* count = nullptr;
  int max_count = 0;
  int max_rows = 0;
  bool are_new = false;  ///< this is that first GEMM
};

/// Stands for x × weightsᵀ.
struct Gemm {
  Operand x = {};
  Weights weights = {};
  Groups groups = {};
  /// Optional, if `HopperGemms::rounds`: the plain values of `x`, which is then left unwritten.
  TensorView unrounded = {};
  TensorView next_weights = {};  ///< optional: worth bringing into L2 while memory is idle
};

}  // namespace octavo::ops::cuda
