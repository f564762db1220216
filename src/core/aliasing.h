#pragma once

// Whether views share memory, from their addresses and strides alone.

#include "octavo/tensor.h"

namespace octavo {

/// Whether two of its elements may have one address, as after PyTorch's `expand`.
bool overlaps_itself(const TensorView& view);

/// Views that interleave, as slices of one fused QKV buffer do, do not overlap. True is certain.
/// False is too, unless they interleave with different strides.
bool overlap(const TensorView& a, const TensorView& b);

/// Whether each element of one is the same element of the other.
bool are_same(const TensorView& a, const TensorView& b);

}  // namespace octavo
