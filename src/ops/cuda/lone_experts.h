#pragma once

// Hopper's kernel for the experts of a lone token: both GEMMs and the gate between them.

#include <algorithm>
#include <cstdint>

#include "core/host_device.h"
#include "core/integer.h"
#include "ops/cuda/gemm.h"
#include "ops/ops.h"

namespace octavo::ops::cuda {

/// How the work is shared out. Each of the token's experts, and last any shared one, has a team of
/// blocks, whose members take a tile of `gate_up` each, if any is left, and then the tiles of
/// `down` in turn. A tile is one block of scales high, and a box is one block of it.
struct Teams {
  static constexpr int max_steps = 16;  ///< boxes in a tile

  struct Member {
    int team;
    int gate_tile;   ///< none if it is past the last
    int first_tile;  ///< of `down`; those without a gate tile come first, and so take the most
  };

  static Teams of(const Weights& down, int count, int multiprocessors) {
    const int hidden_steps = down.outputs / group_columns;
    const auto channel_steps = static_cast<int>(down.elements.shape[1] / group_columns);
    return {.count = count,
            .size = std::min(multiprocessors / count, std::max(2 * channel_steps, hidden_steps)),
            .hidden_steps = hidden_steps,
            .channel_steps = channel_steps};
  }

  /// Whether the kernel takes such experts.
  static bool suit(const Weights& gate_up, const Weights& down, int count, int multiprocessors) {
    const Teams teams = of(down, count, multiprocessors);
    return gate_up.method == Method::block_scaled && down.method == Method::block_scaled &&
           down.elements.shape[1] % group_columns == 0 && teams.gate_tiles() <= teams.size &&
           std::max(teams.hidden_steps, teams.channel_steps) <= max_steps;
  }

  OCTAVO_HOST_DEVICE int gate_tiles() const { return 2 * channel_steps; }
  OCTAVO_HOST_DEVICE int blocks() const { return count * size; }

  /// A block waits for its team's gate tiles. Those are in neighbouring blocks, and all come before
  /// the blocks that have none, so a GPU that runs only some of the grid at once still gets on.
  OCTAVO_HOST_DEVICE Member operator[](int block) const {
    const int extra = block - count * gate_tiles();
    const int team = extra < 0 ? block / gate_tiles() : extra % count;
    const int member = extra < 0 ? block % gate_tiles() : gate_tiles() + extra / count;
    return {team, member, size - 1 - member};
  }

  int count;
  int size;
  int hidden_steps;   ///< in a tile of `gate_up`; `down` has as many tiles
  int channel_steps;  ///< in a tile of `down`
};

struct ExpertWeights {
  Weights gate_up;
  Weights down;
};

struct LoneExperts {
  Teams teams;
  Routing routing;  ///< with a `handover`
  ExpertWeights routed;
  ExpertWeights shared;  ///< of the same shape, if the handover has one
  Activation activation;
  TensorView out;  ///< [teams × `row_multiple`, hidden], 16-bit; each team writes its first row
};

/// It gives the bits that the streamed GEMM and `apply_gate` do.
void run_lone_experts(const LoneExperts& args, CUstream_st* stream);

}  // namespace octavo::ops::cuda
