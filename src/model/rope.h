#pragma once

// The kernels turn channel i of a head with channel i + `pair_distance`. Every other pairing is put
// in that order while Q's and K's weights load, which changes no score.

#include <vector>

#include "device/tensor.h"
#include "model/rank.h"
#include "model/spec.h"

namespace octavo::model {

/// Half a head, unless all channels that turn lie in its first block of FP8 weights. They then stay
/// there, so that the block keeps its scale.
int pair_distance(const RopeSpec& rope);

/// The stored channel that each of a head's channels comes from. Empty if none moves.
std::vector<int> channel_order(const RopeSpec& rope);

/// A rope on the device, as `ops::RopeAppend` takes it.
struct RopeTable {
  RopeTable(const RopeSpec& rope, const Rank& rank, int positions);

  int pair_distance;
  device::Tensor rotations;
  device::Tensor query_scales;  ///< optional
};

}  // namespace octavo::model
