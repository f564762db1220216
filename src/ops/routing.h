#pragma once

// A mixture of experts: which experts a token goes to, and where its rows then lie.

#include <cstdint>
#include <optional>

#include "ops/matrix.h"

namespace octavo::ops {

constexpr int max_experts = 512;
constexpr int max_top_k = 16;

enum class Scoring : std::uint8_t {
  softmax,  ///< over all experts' logits
  sigmoid,  ///< of each
};

/// How a router's logits become a token's choices. It takes the `top_k` experts with the largest
/// score + bias, best first, and the lower index between equals. Without a bias the logits decide,
/// so that scores which round alike make no tie. A token whose logits hold NaN still takes `top_k`
/// different experts.
struct RoutingRule {
  int top_k = 1;
  Scoring scoring = Scoring::softmax;
  bool renormalizes =
      false;         ///< a choice's weight is its score, or that over the chosen scores' sum
  float factor = 1;  ///< then multiplies the weights
};

/// g × sigmoid(slope × g) × (u + 1), where g is the gate, at most `limit`, and u is up, within
/// ±`limit`.
struct ClampedSwiglu {
  float limit = 0;
  float slope = 1;
};

/// One layer's experts. Each is down(activation(gate(x)) × up(x)).
struct Experts {
  RoutingRule rule;
  const Matrix& router;    ///< [experts, hidden], 16-bit; a GPU needs two or more
  TensorView choice_bias;  ///< optional: float32 [experts]
  const Matrix& gate_up;   ///< a stack of [gate's rows and then up's, hidden]
  const Matrix& down;      ///< a stack of [hidden, channels]

  // These are optional. The tensors are float32.
  TensorView router_bias = {};              ///< [experts], added to the logits
  TensorView gate_up_bias = {};             ///< [experts, 2 × channels]
  TensorView down_bias = {};                ///< [experts, hidden]
  std::optional<ClampedSwiglu> clamp = {};  ///< takes the place of activation(gate) × up
  TensorView expert_factors = {};           ///< [experts]: the last factor of a choice's weight
  /// [hidden]: a shared expert's output is multiplied by the sigmoid of this · the token.
  TensorView shared_gate = {};
  /// [hidden]: the router reads the tokens' norm, which they must have, with these gains instead.
  TensorView router_gains = {};
  /// Both or neither: those of a shared expert with no biases and the others' activation.
  /// `Handover::has_shared` says whether `run_experts` takes it on.
  const Matrix* shared_gate_up = nullptr;
  const Matrix* shared_down = nullptr;
};

/// A run of sorted rows that all go to one expert. An expert may have several.
struct alignas(16) RowGroup {
  std::int32_t expert;
  std::int32_t first_row;
  std::int32_t rows;
};

/// What routing prepares for a GPU that runs all of a lone token's experts in one kernel.
struct Handover {
  static constexpr std::int32_t none = -1;            ///< what a forecast is reset to after its use
  static constexpr std::uint32_t blank = 0xffffffff;  ///< a NaN that no arithmetic gives

  /// [top_k]: the expert that each group will probably have. It only decides what is fetched before
  /// the routing is known, and may be wrong in any way.
  std::int32_t* forecast = nullptr;
  /// [top_k + has_shared, 2 × channels], for gate and up in float32; all blank.
  std::uint32_t* sums = nullptr;
  int size = 0;             ///< of `sums`
  bool has_shared = false;  ///< `run_experts` runs the shared expert too, and must be given none
};

/// A step's tokens, each repeated for its choices and sorted by expert. Rows between groups are
/// unspecified. All of it is on the device.
struct Routing {
  Operand sorted = {};  ///< [sorted rows, hidden], as `gate_up` wants it
  std::int64_t tokens = 0;
  int top_k = 0;
  const std::int32_t* rows = nullptr;  ///< [tokens, top_k]: in `sorted`, or -1 for a padding token
  const float* weights = nullptr;      ///< [tokens, top_k]
  const RowGroup* groups = nullptr;    ///< in the order of their rows
  const std::int32_t* group_count = nullptr;
  int max_groups = 0;
  int max_group_rows = 0;
  Handover handover = {};          ///< optional
  const void* unsorted = nullptr;  ///< the tokens that were routed: [tokens, hidden], plain
};

}  // namespace octavo::ops
