#pragma once

// Checks of a mixture of experts. Each stage is checked from what the device made of the one
// before, so neither near-ties nor rounding can add up.

#include <cstdint>
#include <memory>
#include <vector>

#include "ops/gemm_checks.h"

namespace octavo::ops::testing {

struct MixtureShape {
  int experts = 8;
  int hidden = 48;
  int channels = 32;
};

/// One step's tokens.
struct Batch {
  int tokens = 0;
  std::vector<float> x = {};  ///< [tokens, hidden]
  /// Empty, or negative for padding.
  std::vector<std::int64_t> presence = {};
  DType presence_dtype = DType::i64;
  Activation activation = Activation::silu;
  int declared_tokens = 0;  ///< for which the scratch is made, if that is more
  int nan_token = -1;       ///< one that holds a NaN
  bool has_bias = false;    ///< in the update that the norm before the router adds

  bool is_padding(std::int64_t token) const { return !presence.empty() && presence[token] < 0; }
};

class ExpertsTest : public GemmTest {
 protected:
  struct Layer {
    MixtureShape shape;
    RoutingRule rule;
    /// [experts, hidden]: small multiples of a power of two. Every fifth row repeats another.
    std::vector<float> router;
    std::vector<float> choice_bias;  ///< may be empty
    Weights gate_up;
    Weights down;
    std::unique_ptr<Matrix> router_matrix = {};
    std::unique_ptr<Matrix> gate_up_matrix = {};
    std::unique_ptr<Matrix> down_matrix = {};
    // These may be empty.
    std::vector<float> expert_factors = {};
    std::vector<float> shared_gate = {};
    std::vector<float> router_factors = {};  ///< the router's gains over the experts'
  };

  /// A `Routing` on the host.
  struct Choices {
    std::vector<RowGroup> groups;       ///< without empty ones
    std::vector<std::int32_t> experts;  ///< [tokens, top_k], or -1 for padding
    std::vector<float> weights;         ///< [tokens, top_k]
    std::vector<std::int64_t> owners;   ///< for each sorted row, its index in those two, or -1
  };

  /// Without its two stacks.
  Layer describe_layer(MixtureShape shape, const RoutingRule& rule, Encoding encoding);
  Layer make_layer(MixtureShape shape, const RoutingRule& rule, Encoding encoding);
  /// Block FP8 that the device draws, for shapes too large to check on the host.
  std::unique_ptr<Matrix> random_blocks(const MatrixShape& shape);
  Experts experts_of(const Layer& layer);
  Batch random_batch(const Layer& layer, int tokens) const;
  static std::string describe(const Layer& layer, const Batch& batch);

  /// Exactly.
  Norm norm_that_gives(const std::vector<float>& x, int tokens, int width, bool has_bias = false);
  /// Routes, and checks everything about that but which experts were chosen, and their weights.
  /// Fails fatally if the groups cannot be followed.
  void route(const Layer& layer, const Batch& batch, Scratch& scratch, Routing& routing,
             Choices& choices);
  /// `route` and both GEMMs, read by `settle` and by `norm`, with and without a shared expert.
  void check_mixture(const Layer& layer, const Batch& batch);

 private:
  /// The mixture's values at the spots, and how far they may be off: both [tokens, hidden].
  struct Expected {
    Spots spots;
    std::vector<float> values;
    std::vector<float> errors;
  };

  static constexpr float gain = 0x1p30F;  ///< its square hides any mean square

  void read_choices(const Layer& layer, const Batch& batch, const Routing& routing,
                    Choices& choices);
  Expected mix(const Layer& layer, const Choices& choices, std::vector<Decoded> gated) const;
  /// `shared` holds the values of a shared expert, or nothing.
  void check_result(const Batch& batch, const Result& result, const Expected& expected,
                    const std::vector<float>& shared, bool through_norm);
};

}  // namespace octavo::ops::testing
