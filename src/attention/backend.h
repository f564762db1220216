#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "octavo/attention.h"

namespace octavo::attention {

/// The arguments of one `run`, already checked against each other and against the plan.
struct Call {
  const TensorView& q;  ///< [rows, heads, head_dim]; the last axis is contiguous
  const KvCache& cache;
  const TensorView& out;  ///< as `q`, with strides of its own
  const TensorView& lse;  ///< float32 [rows, heads] with any strides, or absent
  float softmax_scale;
};

/// One implementation of attention. It is made for one `CacheSpec` and one `Options`, and refuses
/// by name there what it does not support. It only ever sees valid batches.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string name() const = 0;
  virtual std::size_t workspace_bytes() const { return 0; }
  /// Copies what it needs of the batch, and fills in the plan's tiles, splits and workers.
  virtual Plan plan(const Batch& batch, Stream stream) = 0;
  virtual void run(const Call& call, Stream stream) = 0;
};

namespace reference {
std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options);
}  // namespace reference

// Each device's `append` takes the checked arguments of `attention::append`.

namespace cpu {
std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options);
void append(const KvCache& cache, const TensorView& k, const TensorView& v,
            const TensorView& slots);
}  // namespace cpu

namespace cuda {
std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options);
void append(const KvCache& cache, const TensorView& k, const TensorView& v, const TensorView& slots,
            Stream stream);
}  // namespace cuda

}  // namespace octavo::attention
