#pragma once

// How a block of threads reads and writes one head's `DeltaJournal` and `DeltaDraft`s.

#include "ops/cuda/delta/requests.cuh"
#include "ops/cuda/delta/token.cuh"

namespace octavo::ops::cuda::delta {

static_assert((1 + max_delta_updates) % Quad::size == 0, "a journal's vectors are aligned");

/// In shared memory, padded with zeros.
struct Update {
  Quad key[warp_size];
  Quad change[warp_size];
  float decay;
};

/// For one warp.
__device__ __forceinline__ void read_update(const DeltaShape& shape, const float* decay,
                                            const float* key, const float* change, Update& update) {
  const int channel = lane_index() * Quad::size;
  const Quad own_key = channel < shape.key_dim ? Quad::at(key + channel) : Quad{};
  const Quad own_change = channel < shape.value_dim ? Quad::at(change + channel) : Quad{};
  if (lane_index() == 0) update.decay = *decay;
  update.key[lane_index()] = own_key;
  update.change[lane_index()] = own_change;
}

/// Each warp from `first_warp` on reads an update. Returns how many there are; `block` is null for
/// none.
__device__ __forceinline__ int read_journal(const DeltaShape& shape, int head, const float* block,
                                            int first_warp, Update (&updates)[max_delta_updates]) {
  if (block == nullptr) return 0;
  const DeltaJournal journal(shape, head, block);
  // Also those that do not exist, so that no read waits for the size.
  if (const int own = own_warp() - first_warp; own >= 0 && own < max_delta_updates) {
    read_update(shape, &journal.decay(own), journal.key(own), journal.change(own), updates[own]);
  }
  return static_cast<int>(journal.size());
}

/// Where an update is stored.
struct UpdatePlace {
  float* decay;
  float* key;
  float* change;
};

/// For one warp.
__device__ __forceinline__ void write_update(const DeltaShape& shape, const UpdatePlace& place,
                                             float decay, const Quad& key, const Quad& change) {
  const int channel = lane_index() * Quad::size;
  if (channel < shape.key_dim) *reinterpret_cast<float4*>(place.key + channel) = key.whole();
  if (channel < shape.value_dim)
    *reinterpret_cast<float4*>(place.change + channel) = change.whole();
  if (lane_index() == 0) *place.decay = decay;
}

}  // namespace octavo::ops::cuda::delta
