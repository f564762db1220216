#pragma once

// From each rank's term of a block's output to the update of the residual.

#include "model/rank.h"

namespace octavo::model {

inline ops::Result sum_over_ranks(const Rank& rank, const ops::Result& term) {
  if (rank.communicator.size() == 1) return term;
  const TensorView sum = rank.ops.settle(term);  // each rank has scales of its own
  rank.communicator.all_reduce(sum, rank.stream);
  return {sum};
}

/// An RMS norm, or `x` as it is if there are no gains.
inline ops::Result norm_in_place(ops::Ops& ops, const ops::Result& x, const TensorView& gains,
                                 float epsilon) {
  if (!gains) return x;
  ops.norm({.update = x, .gains = gains, .epsilon = epsilon}, {x.elements});
  return {x.elements};
}

}  // namespace octavo::model
