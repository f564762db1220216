#include "octavo/attention.h"

#include <cmath>
#include <ostream>

#include "attention/backend.h"
#include "attention/validate.h"
#include "core/check.h"

namespace octavo::attention {
namespace {

std::unique_ptr<Backend> choose_backend(const CacheSpec& spec, const Options& options) {
  validate_options(spec, options);
  if (options.kernels == Kernels::reference) return reference::make_backend(spec, options);
  return spec.device.is_cuda() ? cuda::make_backend(spec, options)
                               : cpu::make_backend(spec, options);
}

}  // namespace

void append(const KvCache& cache, const TensorView& k, const TensorView& v, const TensorView& slots,
            Stream stream) {
  validate_append(cache, k, v, slots);
  if (slots.shape[0] == 0) return;
  if (cache.k.device.is_cuda()) {
    cuda::append(cache, k, v, slots, stream);
  } else {
    cpu::append(cache, k, v, slots);
  }
}

Attention::Attention(const CacheSpec& spec, const Options& options)
    : spec_(spec), options_(options), backend_(choose_backend(spec, options)) {}

Attention::Attention(Attention&&) noexcept = default;
Attention& Attention::operator=(Attention&&) noexcept = default;
Attention::~Attention() = default;

Plan Attention::plan(const Batch& batch, Stream stream) {
  validate_batch(batch, spec_, options_.limits);
  Plan plan = backend_->plan(batch, stream);
  plan.kernels = backend_->name();
  plan.requests = static_cast<int>(batch.kv_lengths.size());
  plan.query_tokens = batch.query_offsets.back();
  planned_tokens_ = plan.query_tokens;
  return plan;
}

void Attention::run(const TensorView& q, const KvCache& cache, const TensorView& out,
                    const RunOptions& options, Stream stream) {
  require(planned_tokens_.has_value(), "attention.run: there is no plan yet; call plan first");
  const float default_scale = 1.0F / std::sqrt(static_cast<float>(spec_.head_dim));
  const Call call{.q = q,
                  .cache = cache,
                  .out = out,
                  .lse = options.lse,
                  .softmax_scale = options.softmax_scale.value_or(default_scale)};
  validate_call(call, spec_, options_.num_heads);
  const std::int64_t spare_rows = q.shape[0] - *planned_tokens_;
  require(spare_rows == 0 || (spare_rows > 0 && options.allow_padding), "attention.run: q has ",
          q.shape[0], " tokens, but the plan's query_offsets end at ", *planned_tokens_,
          spare_rows > 0 ? "; set allow_padding if the rest is padding" : "");
  if (q.shape[0] > 0) backend_->run(call, stream);
}

std::string Attention::kernels() const { return backend_->name(); }

std::size_t Attention::workspace_bytes() const { return backend_->workspace_bytes(); }

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  return out << plan.kernels << ": " << plan.requests << " requests, " << plan.query_tokens
             << " query tokens; " << plan.narrow_tiles << " narrow and " << plan.wide_tiles
             << " wide tiles, " << plan.splits << " splits, on " << plan.workers << " workers";
}

}  // namespace octavo::attention
