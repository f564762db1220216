#pragma once

#include <vector>

#include "model/checkpoint.h"
#include "model/spec.h"

namespace octavo::model {

/// A number for each KV head of one layer.
struct PerHead {
  std::vector<float> k;
  std::vector<float> v;
};

/// For each layer with a cache, magnitudes that no key or value can exceed, whatever the tokens,
/// but for rounding. A layer that keeps a state has no heads.
///
/// An RMS norm's output, before its gains, is at most √hidden_size long. So a channel is at most
/// that × the length of (its row of weights × the gains) + |bias|, and a key's channel, however it
/// is rotated and mixed, is at most its head's length. A mixer with no norm before it reads the
/// residual itself, which is bounded too if every earlier block has a norm after it.
std::vector<PerHead> kv_bounds(const ModelSpec& model, const Checkpoint& checkpoint);

}  // namespace octavo::model
