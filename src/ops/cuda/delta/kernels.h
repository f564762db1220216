#pragma once

// Launchers for the delta rule's kernels, which docs/delta-kernels.md derives. A step has at least
// one row, and its two `Result`s are not blank and have neither a bias nor a mixture.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "ops/cuda/delta/limits.h"
#include "ops/sampling.h"

namespace octavo::ops::cuda::delta {

/// A request with up to this many tokens in the step is short, and goes token by token. A long one
/// goes tile by tile, on tensor cores.
constexpr int most_short_tokens = 16;
static_assert(1 + max_drafts <= most_short_tokens, "only short requests have drafts");
constexpr int tile_tokens = 32;

/// How much of a state is left after some of a tile's tokens.
struct alignas(16) Decays {
  float from_start;  ///< those up to this one, itself included
  float to_end;      ///< those after this one
  float whole;       ///< all of them
  float unused;
};

/// What `prepare_tiles` leaves for `scan_tiles`, in the rows of long requests. The 16-bit numbers
/// have the activations' type.
struct Prepared {
  std::uint16_t* queries;  ///< [key_heads, tokens, head_dim], of length 1
  std::uint16_t* keys;     ///< the same
  std::uint16_t* values;   ///< [value_heads, tokens, head_dim]
  /// [value_heads, tokens, 2 × tile_tokens]: a token's row of its tile's T, and then that of P.
  std::uint16_t* triangles;
  Decays* decays;  ///< [value_heads, tokens]
};

OCTAVO_HOST_DEVICE bool is_short(const DeltaRule& args, int tokens) {
  return tokens > 0 && (tokens <= most_short_tokens || args.is_sequential);
}

inline int most_long_requests(const DeltaRule& args) {
  if (args.is_sequential) return 0;
  return static_cast<int>(
      std::min(args.requests.counts.shape[0], args.out.shape[0] / (most_short_tokens + 1)));
}

/// For long requests: all that does not depend on the state.
void prepare_tiles(const DeltaRule& args, const Prepared& prepared, cudaStream_t stream);
/// And then their outputs and blocks.
void scan_tiles(const DeltaRule& args, const Prepared& prepared, cudaStream_t stream);
/// All for short requests, and zeros for the rows of no request. `arrivals` is [requests,
/// 2 × key_heads], and holds zeros before and after.
void recur(const DeltaRule& args, unsigned* arrivals, cudaStream_t stream);

}  // namespace octavo::ops::cuda::delta
