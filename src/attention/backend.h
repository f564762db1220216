#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "attention/batch_view.h"
#include "attention/mask.h"
#include "octavo/attention.h"

namespace octavo::attention {

/// The arguments of one `run`, already checked against each other and against the plan.
struct Call {
  const TensorView& q;    ///< [rows, heads, head_dim]; the last axis is contiguous
  const KvCache& cache;   ///< always paged; its pages and their size may differ from the spec's
  const TensorView& out;  ///< as `q`, with strides of its own
  const TensorView& lse;  ///< float32 [rows, heads] with any strides, or absent
  float softmax_scale;
  const TensorView& sinks;  ///< float32 [heads] with any stride, or absent
  MaskTable mask;
};

/// One implementation of attention. It is made for one `CacheSpec` and one `Options`, and refuses
/// by name there what it does not support. `plan` only ever sees valid batches.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string name() const = 0;
  virtual std::size_t workspace_bytes() const { return 0; }
  virtual bool is_capturing(Stream /*stream*/) const { return false; }
  /// Copies what it needs of the batch, and fills in the plan's tiles, splits and workers.
  virtual Plan plan(const Batch& batch, Stream stream) = 0;
  /// Checks the batch too, and leaves an empty plan if it is malformed. Returns the fewest rows
  /// that q can safely have. Unless overridden, it reads the batch on the host and calls `plan`.
  virtual int plan_on_device(const BatchView& batch, Stream stream);
  /// The first fault that `plan_on_device` has found since the last call.
  virtual Fault take_fault();
  virtual void run(const Call& call, Stream stream) = 0;

 private:
  Fault fault_ = {};
};

/// The checked arguments of `attention::merge`.
struct Merge {
  std::span<const State> parts;
  const State& merged;
};

namespace reference {
std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options);
}  // namespace reference

// Each device's `append` takes the checked arguments of `attention::append`.

namespace cpu {
std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options);
void append(const KvCache& cache, const TensorView& k, const TensorView& v,
            const TensorView& slots);
void merge(const Merge& merge);
}  // namespace cpu

namespace cuda {
std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options);
void append(const KvCache& cache, const TensorView& k, const TensorView& v, const TensorView& slots,
            Stream stream);
void merge(const Merge& merge, Stream stream);
}  // namespace cuda

}  // namespace octavo::attention
