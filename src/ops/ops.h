#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/check.h"
#include "octavo/kv_cache.h"
#include "ops/delta.h"
#include "ops/matrix.h"
#include "ops/routing.h"
#include "ops/sampling.h"
#include "ops/scratch.h"

namespace octavo::ops {

// In ops/seats.h.
struct SeatedStep;
struct DraftPass;

/// What a gated GEMM applies to its gate.
enum class Activation : std::uint8_t {
  silu,
  gelu_tanh,  ///< GELU by the tanh approximation
};

/// What follows a GEMM's sums, in this order.
struct Epilogue {
  TensorView bias = {};                      ///< optional: float32, one for each row of weights
  Activation activation = Activation::silu;  ///< for `gated_linear` alone
  /// Optional, for `linear`: it may add its result to this, and then returns an absent one.
  TensorView residual = {};
  /// An optional hint: the weights of the next GEMM, which this one may bring into the cache while
  /// it waits for its input or has no more of its own to fetch.
  const Matrix* next = nullptr;
};

/// sum = residual_factor × residual + factor × update; the residual becomes the sum; out = its RMS
/// norm × gains.
struct Norm {
  TensorView residual = {};  ///< if absent, the update's elements may be overwritten with the sum
  Result update = {};        ///< optional, if there is a residual
  float factor = 1;
  TensorView gains = {};  ///< float32 [width]; without them, out is the sum itself
  float epsilon = 0;
  /// Optional, with a residual and an update: float32 [width]. The update first gets an RMS norm of
  /// its own with these gains, which may overwrite its elements.
  TensorView update_gains = {};
  float residual_factor = 1;
};

/// What happens between the QKV GEMM and attention, in this order: a norm of the queries and of the
/// keys, rotation, the queries' scale, mixing, and the write of K and V to the cache.
struct RopeAppend {
  /// [tokens, (heads + 2 × kv_heads) × head_dim]. Q's values are written to the elements; those of
  /// K and V are left unspecified.
  Result qkv = {};
  /// Optional: float32 gains of an RMS norm. They are [head_dim], and each head has its own norm;
  /// or, with `mean_squares`, there is one for each column of Q, and all heads share a norm.
  TensorView q_norm = {};
  TensorView k_norm = {};        ///< likewise; present if and only if `q_norm` is
  TensorView mean_squares = {};  ///< optional: as `Ops::mean_squares` writes them
  float norm_epsilon = 0;
  /// float32 [positions, head_dim]: head_dim / 2 cosines, then as many sines, one for each pair.
  TensorView rotations = {};
  /// A head is runs of twice this many channels, in which channel i turns with channel i + this. 0
  /// stands for head_dim / 2. If it is less, head_dim is a power of two, and this a multiple of 8.
  int pair_distance = 0;
  TensorView query_scales = {};  ///< optional: float32 [positions]
  /// Multiplies each query and key head by one orthogonal matrix, which changes no score, but
  /// spreads large channels over the rest before the cache rounds them. With n the largest power of
  /// two in head_dim / 2, each run of n channels and its partners get a Walsh-Hadamard transform.
  bool mixes_keys = false;
  TensorView positions = {};  ///< int32 [tokens]
  TensorView slots = {};      ///< int64 [tokens]; a token with a negative slot writes nothing
  KvCache cache = {};
  /// Optional: int64 [2], raised by the elements of K and of V that were too large for the cache.
  TensorView saturated = {};
  bool norms_values = false;  ///< each head of V gets an RMS norm too, without gains
  /// `qkv` has no columns for K and V, and there is no `k_norm`. The cache only gives head_dim.
  bool is_query_only = false;
  /// More columns of `qkv`, between Q's and K's, and a multiple of head_dim. Their values are
  /// written to the elements as they are.
  int gate_width = 0;
};

/// out = activation(gates) × values, element by element. All are [rows, width]. The rows of `gates`
/// and of `values` may be any stride apart, and `out` may be either of them. On a GPU, every row
/// starts on a multiple of 16 bytes.
struct Gate {
  std::optional<Activation> activation = {};  ///< the sigmoid if unset
  TensorView gates = {};
  TensorView values = {};
  TensorView out = {};
};

/// The columns of `Ops::mean_squares`: Q's, K's, and zeros up to the size that ranks can sum.
constexpr int mean_square_columns = 8;

/// logit = factor × sum, and then, if the cap is positive, cap × tanh(logit / cap).
struct LogitRule {
  float factor = 1;
  float cap = 0;
};

/// The tokens that `route` sends to experts.
struct RoutedTokens {
  TensorView x = {};  ///< [tokens, hidden]
  /// Optional: int32 or int64 [tokens]. A negative one marks padding, which reaches no expert.
  TensorView presence = {};
  /// Optional: int64 [2], raised by the number of experts that got a token, and by 1.
  TensorView reached = {};
  /// Optional, with a residual: `x` is its output, and is yet to be written.
  Norm norm = {};
};

/// A decoder's operations, queued on one device's stream.
///
/// Tensors are dense, on that device, and of `activation_dtype()` unless stated. Callers are inside
/// Octavo, so shapes are trusted; zero rows are allowed. No call leaves anything behind for
/// another, except in its result and in hints that change no bits. On the CPU, a row's bits depend
/// on neither the other rows nor the thread count. Nor do they on a GPU with `batch_invariant`.
class Ops {
 public:
  virtual ~Ops() = default;

  /// The kernels that run, such as "cpu avx2".
  virtual std::string name() const = 0;
  /// float32 on the CPU; the model's 16-bit type on a GPU.
  virtual DType activation_dtype() const = 0;

  /// Whether these ops multiply only by matrices whose `WeightFormat::must_be_packed`.
  virtual bool needs_packed_weights() const { return false; }

  /// Calls `step`, which queues many ops and attention runs. The CPU keeps its threads at hand.
  virtual void run_step(const std::function<void()>& step) { step(); }

  // What ops take from a scratch, for up to so many rows.

  /// The operand of `weights`, and `linear`, `gated_linear` or `project` with them. A gated GEMM's
  /// output counts as the operand of the next matrix.
  virtual ScratchNeed linear_need(const Matrix& weights, std::int64_t rows) const = 0;
  /// `route` and both grouped GEMMs.
  virtual ScratchNeed experts_need(const Experts& experts, std::int64_t tokens) const = 0;
  virtual ScratchNeed delta_need(const DeltaShape& shape, std::int64_t tokens) const = 0;

  // A step's first and last, and a drafter's, as in ops/seat_updates.h and draft_updates.h.

  /// Updates the seats from the uploaded chunks, and derives the step's arrays. On a GPU, the next
  /// kernel must not start early; those after it may then read the arrays before they wait.
  virtual void begin_step(const SeatedStep& step) = 0;
  /// Verifies the drafts, puts the draws that stand in their seats, and looks up n-gram drafts.
  virtual void end_step(const SeatedStep& step) = 0;
  /// For each of the step's tokens, the prompt's next one or the one that was drawn after it.
  virtual void list_next_tokens(const SeatedStep& step, std::int32_t* out) = 0;
  /// As `begin_step`, for a pass. If that has no tokens, any kernel may follow.
  virtual void begin_pass(const DraftPass& pass) = 0;
  /// Puts its samples in their seats, as drafts.
  virtual void end_pass(const DraftPass& pass) = 0;

  // Passes over rows.

  /// out[t] = factor × table[tokens[t]], for int32 `tokens` and a 16-bit table.
  virtual void embed(const Matrix& table, const TensorView& tokens, float factor,
                     const TensorView& out) = 0;
  /// out[i] = x[rows[i]], for int32 `rows`. A negative one stands for row 0.
  virtual void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) = 0;
  /// out[r, c] = x[r, columns[c]], or -inf where that int32 is negative. Both are float32.
  virtual void gather_columns(const TensorView& x, const TensorView& columns,
                              const TensorView& out) = 0;
  /// out = x. The rows of `out` may be any stride apart, as in `Gate`.
  virtual void copy_rows(const TensorView& x, const TensorView& out) = 0;
  /// Plain activations in the form that a matrix wants. That may be `x` itself.
  virtual Operand round(const TensorView& x, InputFormat format, Scratch& scratch) = 0;
  /// Writes a result's values to its elements, and returns those.
  virtual TensorView settle(const Result& result) = 0;
  /// A plain `out` may be the update's elements.
  virtual void norm(const Norm& args, const Operand& out) = 0;
  /// For each row of `qkv`, factor × the mean square of its first `q_width` values, and of the next
  /// `k_width`. `out` is float32 [rows, mean_square_columns].
  virtual void mean_squares(const Result& qkv, int q_width, int k_width, float factor,
                            const TensorView& out) = 0;
  virtual void rope_append(const RopeAppend& args) = 0;
  virtual void gate(const Gate& args) = 0;

  /// On the CPU, a request's bits do not depend on how its tokens are cut into calls either.
  /// A GPU reads the requests and their blocks while earlier kernels still run. So the requests
  /// must come from the host or from `begin_step`, and the blocks from a call before that.
  virtual void delta_rule(const DeltaRule& args, Scratch& scratch) = 0;

  // GEMMs. Each `x` has the format that `weights.input()` names.

  /// x × weightsᵀ. The result may point to the scales of `x`.
  virtual Result linear(const Operand& x, const Matrix& weights, const Epilogue& epilogue,
                        Scratch& scratch) = 0;
  /// `round` and then `linear`, which a GPU may do in one kernel.
  virtual Result round_and_linear(const TensorView& x, const Matrix& weights,
                                  const Epilogue& epilogue, Scratch& scratch) {
    return linear(round(x, weights.input(), scratch), weights, epilogue, scratch);
  }
  /// activation(gate) × up, where the first half of x × weightsᵀ is the gate.
  virtual Operand gated_linear(const Operand& x, const Matrix& weights, const Epilogue& epilogue,
                               InputFormat out_format, Scratch& scratch) = 0;
  /// x × weightsᵀ as float32 logits, for weights that take plain input. Of the scratch, it only
  /// uses the temporary part.
  virtual void project(const TensorView& x, const Matrix& weights, const LogitRule& rule,
                       const TensorView& out, Scratch& scratch) = 0;

  // A mixture of experts takes these three in turn.

  virtual Routing route(const Experts& experts, const RoutedTokens& tokens, Scratch& scratch) = 0;
  /// `gated_linear` of each sorted row with its expert's `gate_up`, as `down` wants it.
  virtual Operand grouped_gated_linear(const Experts& experts, const Routing& routing,
                                       Activation activation, Scratch& scratch) = 0;
  /// Multiplies each sorted row of `x` by its expert's `down`. The result has a row for each token:
  /// `shared`, if it is present, and then its choices' rows times their weights. Only `norm` and
  /// `settle` can read it, while the routed tokens last. `shared` must be queued before
  /// `grouped_gated_linear` is.
  virtual Result grouped_linear(const Operand& x, const Experts& experts, const Routing& routing,
                                const Result& shared, Scratch& scratch) = 0;
  /// Both of those, which a GPU may do in one kernel.
  virtual Result run_experts(const Experts& experts, const Routing& routing, Activation activation,
                             const Result& shared, Scratch& scratch) {
    return grouped_linear(grouped_gated_linear(experts, routing, activation, scratch), experts,
                          routing, shared, scratch);
  }

  /// Samples each row of float32 `logits` [rows, vocabulary] as described in ops/sampling.h.
  /// `scratch` is like `logits`. `rules` and `samples` are device arrays with one entry a row.
  virtual void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
                      Sample* samples) = 0;

 protected:
  /// Applies `update_gains` and `residual_factor`, each in a pass of its own. Returns what is left.
  Norm begin_norm(const Norm& args);
  /// Runs the tokens' norm, if they have one, and returns what the router reads.
  TensorView norm_for_routing(const Experts& experts, const RoutedTokens& tokens, Scratch& scratch);
};

// `dtype`, BF16 or FP16, is the model's 16-bit type.
std::unique_ptr<Ops> make_cpu_ops(DType dtype);
std::unique_ptr<Ops> make_cuda_ops(int index, DType dtype, Stream stream, bool batch_invariant);

inline std::unique_ptr<Ops> make_ops(Device device, DType dtype, Stream stream,
                                     bool batch_invariant = false) {
  return device.is_cuda() ? make_cuda_ops(device.index, dtype, stream, batch_invariant)
                          : make_cpu_ops(dtype);
}

}  // namespace octavo::ops
