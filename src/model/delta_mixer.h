#pragma once

#include <memory>

#include "model/mixer.h"

namespace octavo::model {

/// A rank takes some key heads, and the value heads that go with them.
ops::DeltaShape share_of(const ops::DeltaShape& whole, Shard shard);

std::unique_ptr<Mixer> make_delta_mixer(const DeltaSpec& spec, const ModelSpec& model, Shard shard,
                                        WeightSource& source);

}  // namespace octavo::model
