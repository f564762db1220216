#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "octavo/kv_cache.h"
#include "ops/sampling.h"

namespace octavo::ops {

/// A weight matrix [rows, columns] in its device's own layout. Only the `Ops` that made it reads
/// it.
class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual std::size_t bytes() const = 0;
};

/// What happens between the QKV product and attention, in this order: bias, a norm of each query
/// and key head, rotation, and the write of K and V to the cache.
struct RopeAndAppend {
  /// [tokens, (heads + 2 × kv_heads) × head_dim]. Q is replaced; K and V are left unspecified.
  TensorView qkv = {};
  TensorView bias = {};    ///< optional: float32, one per column of `qkv`
  TensorView q_norm = {};  ///< optional: float32 [head_dim], RMS norm weights
  TensorView k_norm = {};  ///< present if and only if `q_norm` is
  float norm_epsilon = 0;
  /// float32 [positions, head_dim]: head_dim / 2 cosines, then as many sines. Channel i turns with
  /// channel i + head_dim / 2.
  TensorView rotations = {};
  TensorView positions = {};  ///< int32 [tokens]
  TensorView slots = {};      ///< int64 [tokens]; a token with a negative slot writes nothing
  KvCache cache = {};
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

  /// Stacks host matrices of equal width, converted to the weights' type. Each is float32, BF16 or
  /// FP16, with contiguous rows at any stride and alignment, and is not needed after the call.
  virtual std::unique_ptr<Matrix> load_matrix(std::span<const TensorView> parts) = 0;
  /// Element (r, c) is `deviation × random_bell(seed, r × columns + c)`.
  virtual std::unique_ptr<Matrix> random_matrix(std::int64_t rows, std::int64_t columns,
                                                float deviation, std::uint64_t seed) = 0;

  /// Replaces each `placeholder(i)` in int32 `tokens` by `previous[i].token`, or by 0 if that
  /// failed.
  virtual void fill_placeholders(const TensorView& tokens, const Sample* previous) = 0;
  /// out[t] = table[tokens[t]], for int32 `tokens`.
  virtual void embed(const Matrix& table, const TensorView& tokens, const TensorView& out) = 0;
  /// out = x × weightsᵀ. `out` may also be float32.
  virtual void linear(const TensorView& x, const Matrix& weights, const TensorView& out) = 0;
  /// residual += update, unless that is absent; then out = RMS norm of residual × float32 `weight`.
  /// `out` may be `update`.
  virtual void add_and_norm(const TensorView& residual, const TensorView& update,
                            const TensorView& weight, float epsilon, const TensorView& out) = 0;
  virtual void rope_and_append(const RopeAndAppend& args) = 0;
  /// out = silu(gate) × up, where each row of `gate_up` is its gate followed by its up.
  virtual void silu_and_multiply(const TensorView& gate_up, const TensorView& out) = 0;
  /// out[i] = x[rows[i]], for int32 `rows`.
  virtual void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) = 0;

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
