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

}  // namespace octavo::model
