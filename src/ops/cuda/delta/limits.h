#pragma once

// The shapes that the GPU's delta rule takes. Smaller heads and fewer taps are padded with zeros to
// these limits, so each kernel is compiled for one shape.

#include "core/check.h"
#include "ops/delta.h"

namespace octavo::ops::cuda::delta {

constexpr int head_dim = 128;
constexpr int head_dim_multiple = 8;
constexpr int taps = 4;

/// Throws for any other shape. The message starts with `caller`.
inline void check_shape(const DeltaShape& shape, const char* caller) {
  const auto check_head = [&](const char* name, int size) {
    require(size <= head_dim && size % head_dim_multiple == 0, caller, ": the delta rule's ", name,
            " is ", size, ", but a GPU takes multiples of ", head_dim_multiple, " up to ", head_dim,
            "; use the CPU");
  };
  check_head("key_dim", shape.key_dim);
  check_head("value_dim", shape.value_dim);
  require(shape.taps <= taps, caller, ": the delta rule's convolution has ", shape.taps,
          " taps, but a GPU takes up to ", taps, "; use the CPU");
}

}  // namespace octavo::ops::cuda::delta
