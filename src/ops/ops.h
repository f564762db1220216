#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "octavo/kv_cache.h"
#include "ops/comparison.h"
#include "ops/fp8.h"
#include "ops/sampling.h"

namespace octavo::ops {

/// A weight matrix [rows, columns] in its device's own layout. Only the `Ops` that made it reads
/// it.
class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual std::size_t bytes() const = 0;
  /// How it is held and multiplied, for people, such as "widened fp8".
  virtual std::string_view kind() const = 0;
  /// A hint that this matrix's product has long to wait for its input, and is followed by `next`'s.
  virtual void precede(const Matrix& /*next*/) {}
};

/// What happens between the QKV product and attention, in this order: bias, a norm of each query
/// and key head, rotation, mixing, and the write of K and V to the cache.
struct RopeAndAppend {
  /// [tokens, (heads + 2 × kv_heads) × head_dim]. Q is replaced; K and V are left unspecified.
  Result qkv = {};
  TensorView bias = {};    ///< optional: float32, one per column of `qkv`
  TensorView q_norm = {};  ///< optional: float32 [head_dim], RMS norm weights
  TensorView k_norm = {};  ///< present if and only if `q_norm` is
  float norm_epsilon = 0;
  /// float32 [positions, head_dim]: head_dim / 2 cosines, then as many sines. Channel i turns with
  /// channel i + head_dim / 2.
  TensorView rotations = {};
  /// Multiplies each query and key head by one orthogonal matrix, which changes no score, but
  /// spreads large channels over the rest before the cache rounds them. With n the largest power of
  /// two in head_dim / 2, each run of n channels and its partners get a Walsh-Hadamard transform.
  bool mixes_keys = false;
  TensorView positions = {};  ///< int32 [tokens]
  TensorView slots = {};      ///< int64 [tokens]; a token with a negative slot writes nothing
  KvCache cache = {};
  /// Optional: int64 [2], raised by the elements of K and of V that were too large for the cache.
  TensorView saturated = {};
};

/// A decoder's operations, queued on one device's stream.
///
/// Tensors are dense, on that device, and of `activation_dtype()` unless stated. Callers are inside
/// Octavo, so shapes are trusted; zero rows are allowed. On the CPU, a row's bits depend on neither
/// the other rows nor the thread count.
class Ops {
 public:
  virtual ~Ops() = default;

  /// The kernels that run, such as "cpu avx2".
  virtual std::string name() const = 0;
  /// float32 on the CPU; the weights' type on a GPU.
  virtual DType activation_dtype() const = 0;

  /// Calls `step`, which queues many ops and attention runs. The CPU keeps its threads at hand.
  virtual void run_step(const std::function<void()>& step) { step(); }

  /// Stacks host matrices of equal width, converted to the weights' type, or to e4m3 with `fp8`.
  /// Each is float32, BF16 or FP16, or e4m3 if `fp8` has scales. It has contiguous rows at any
  /// stride and alignment, and is not needed after the call.
  virtual std::unique_ptr<Matrix> load_matrix(std::span<const TensorView> parts,
                                              const std::optional<Fp8Format>& fp8) = 0;
  /// Stored element (r, c) is `deviation × random_bell(seed, r × columns + c)`. An `fp8` must have
  /// scales.
  virtual std::unique_ptr<Matrix> random_matrix(std::int64_t rows, std::int64_t columns,
                                                float deviation, std::uint64_t seed,
                                                const std::optional<Fp8Format>& fp8) = 0;

  // Only a GPU needs the next four. It holds one rounded operand and one product's partial sums at
  // a time, so each result must be read by the op that writes the next operand, or before it.

  /// Makes room for `max_rows` rows of input to any matrix made so far, and returns its bytes.
  virtual std::size_t reserve_operands(std::int64_t /*max_rows*/) { return 0; }
  /// Where an op should write the input of `weights`: to `plain`, or rounded, to that room.
  virtual Operand operand_for(const Matrix& /*weights*/, const TensorView& plain) { return plain; }
  /// The same for an input that has already been written to `plain`.
  virtual Operand round_for(const Matrix& /*weights*/, const TensorView& plain) { return plain; }
  /// Finishes a result in place, for a reader that cannot.
  virtual TensorView settle(const Result& result) { return result; }

  /// Replaces each `placeholder(i)` in int32 `tokens` by `previous[i].token`, or by 0 if that
  /// failed.
  virtual void fill_placeholders(const TensorView& tokens, const Sample* previous) = 0;
  /// out[t] = table[tokens[t]], for int32 `tokens` and a 16-bit table.
  virtual void embed(const Matrix& table, const TensorView& tokens, const TensorView& out) = 0;
  /// out = x × weightsᵀ. If the weights take plain input, `out` may also be float32, and the
  /// result is then settled.
  virtual Result linear(const Operand& x, const Matrix& weights, const TensorView& out) = 0;
  /// `linear` for an update of `residual`. A product that adds itself returns an absent result.
  virtual Result linear_update(const Operand& x, const Matrix& weights, const TensorView& out,
                               const TensorView& /*residual*/) {
    return linear(x, weights, out);
  }
  /// residual += update, unless that is absent; then out = RMS norm of residual × float32 `weight`.
  /// `out` may be `update`.
  virtual void add_and_norm(const TensorView& residual, const Result& update,
                            const TensorView& weight, float epsilon, const Operand& out) = 0;
  virtual void rope_and_append(const RopeAndAppend& args) = 0;
  /// out = silu(gate) × up, where each row of `gate_up` is its gate followed by its up.
  virtual void silu_and_multiply(const Result& gate_up, const Operand& out) = 0;
  /// `silu_and_multiply` of x × weightsᵀ. `scratch` has room for that product.
  virtual void gated_linear(const Operand& x, const Matrix& weights, const TensorView& scratch,
                            const Operand& out) {
    silu_and_multiply(linear(x, weights, scratch), out);
  }
  /// out[i] = x[rows[i]], for int32 `rows`.
  virtual void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) = 0;

  /// Compares float32 `logits` [rows, vocabulary] with `reference`, which is like it. `targets` is
  /// int32 [rows], and `out` a device array with one entry a row.
  virtual void compare(const TensorView& reference, const TensorView& logits,
                       const TensorView& targets, Comparison* out) = 0;

  /// Samples each row of float32 `logits` [rows, vocabulary] as described in ops/sampling.h.
  /// `scratch` is like `logits`. `rules` and `samples` are device arrays with one entry a row.
  virtual void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
                      Sample* samples) = 0;
};

// `dtype`, BF16 or FP16, is the weights' type.
std::unique_ptr<Ops> make_cpu_ops(DType dtype);
std::unique_ptr<Ops> make_cuda_ops(int index, DType dtype, Stream stream);

inline std::unique_ptr<Ops> make_ops(Device device, DType dtype, Stream stream) {
  return device.is_cuda() ? make_cuda_ops(device.index, dtype, stream) : make_cpu_ops(dtype);
}

}  // namespace octavo::ops
