#pragma once

#include <algorithm>

#include "model/spec.h"

namespace octavo::model {

/// The indices [begin, begin + count).
struct Range {
  int begin = 0;
  int count = 0;

  Range operator*(int factor) const { return {begin * factor, count * factor}; }
};

/// One rank's share of a model: some heads and channels of every block, and of every expert.
struct Shard {
  int rank = 0;
  int ranks = 1;

  /// Where there are fewer than ranks, as KV heads may be, several ranks hold the same one.
  Range share_of(int count) const {
    return {static_cast<int>(std::int64_t{rank} * count / ranks), std::max(1, count / ranks)};
  }
  /// It alone holds the embedding, the output head, and the biases that are summed over ranks.
  bool is_first() const { return rank == 0; }
};

/// Throws `InvalidArgument`, listing the numbers that would do, unless `ranks` can share a valid
/// model equally.
void validate_ranks(const ModelSpec& model, int ranks);

}  // namespace octavo::model
