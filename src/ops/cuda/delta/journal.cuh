#pragma once

// How a block of threads reads and writes one head's `DeltaJournal`.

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

/// Each warp from `first_warp` on reads an update. Returns how many there are; `block` is null for
/// none.
__device__ __forceinline__ int read_journal(const DeltaShape& shape, int head, const float* block,
                                            int first_warp, Update (&updates)[max_delta_updates]) {
  if (block == nullptr) return 0;
  const DeltaJournal journal(shape, head, block);
  // Also those that do not exist, so that no read waits for the size.
  if (const int own = own_warp() - first_warp; own >= 0 && own < max_delta_updates) {
    const int channel = lane_index() * Quad::size;
    const Quad key = channel < shape.key_dim ? Quad::at(journal.key(own) + channel) : Quad{};
    const Quad change =
        channel < shape.value_dim ? Quad::at(journal.change(own) + channel) : Quad{};
    if (lane_index() == 0) updates[own].decay = journal.decay(own);
    updates[own].key[lane_index()] = key;
    updates[own].change[lane_index()] = change;
  }
  return static_cast<int>(journal.size());
}

/// For one warp.
__device__ __forceinline__ void write_update(const DeltaShape& shape,
                                             const DeltaJournal<float>& journal, int index,
                                             float decay, const Quad& key, const Quad& change) {
  const int channel = lane_index() * Quad::size;
  if (channel < shape.key_dim)
    *reinterpret_cast<float4*>(journal.key(index) + channel) = key.whole();
  if (channel < shape.value_dim)
    *reinterpret_cast<float4*>(journal.change(index) + channel) = change.whole();
  if (lane_index() == 0) journal.decay(index) = decay;
}

}  // namespace octavo::ops::cuda::delta
