// A prefix that the whole batch shares. All query tokens attend to it as one request, which reads
// it once and fills wide tiles; then each request attends to its own keys, and the two are merged.
// Every run does all three steps, so one captured graph serves batches with and without a prefix.

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "attention/backend.h"
#include "device/staging.h"
#include "device/tensor.h"

namespace octavo::attention {
namespace {

Options prefix_options(Options options) {
  options.causal = false;
  options.custom_mask = CustomMask::none;
  options.limits.max_requests = 1;
  options.limits.max_query_tokens = options.limits.max_cascade_tokens;
  return options;
}

class CascadeBackend final : public Backend {
 public:
  CascadeBackend(const CacheSpec& spec, const Options& options)
      : driver_(device::open(spec.device)),
        page_size_(spec.page_size),
        prefix_(make_plain_backend(spec, prefix_options(options))),
        rest_(make_plain_backend(spec, options)),
        prefix_out_(*driver_, spec.device.is_cuda() ? DType::bf16 : DType::f32,
                    {options.limits.max_cascade_tokens, options.num_heads, spec.head_dim}),
        prefix_lse_(*driver_, DType::f32, {options.limits.max_cascade_tokens, options.num_heads}),
        rest_lse_(*driver_, DType::f32, {options.limits.max_query_tokens, options.num_heads}),
        merged_tokens_(driver_, sizeof(std::int32_t)) {}

  std::string name() const override { return rest_->name(); }

  std::size_t workspace_bytes() const override {
    if (!driver_->device().is_cuda()) return 0;
    return prefix_->workspace_bytes() + rest_->workspace_bytes() + prefix_out_.bytes() +
           prefix_lse_.bytes() + rest_lse_.bytes() + merged_tokens_.size();
  }

  bool is_capturing(Stream stream) const override { return rest_->is_capturing(stream); }

  Plan plan(const Batch& batch, Stream stream) override {
    const std::int32_t tokens = batch.shared_pages > 0 ? batch.query_offsets.back() : 0;
    Plan plan = tokens > 0 ? plan_rest(batch, stream) : rest_->plan(batch, stream);
    const Plan prefix = plan_prefix(batch, tokens, stream);
    std::memcpy(merged_tokens_.stage(), &tokens, sizeof(tokens));
    merged_tokens_.upload(sizeof(tokens), stream);

    plan.narrow_tiles += prefix.narrow_tiles;
    plan.wide_tiles += prefix.wide_tiles;
    plan.splits += prefix.splits;
    plan.workers = std::max(plan.workers, prefix.workers);
    return plan;
  }

  void run(const Call& call, Stream stream) override {
    const std::int64_t rows = std::min(call.q.shape[0], prefix_lse_.shape[0]);
    const auto first_rows = [rows](const TensorView& view) { return view.slice(0, 0, rows); };
    const TensorView& lse = call.lse ? call.lse : rest_lse_;
    std::array<State, 2> states = {State{first_rows(prefix_out_), first_rows(prefix_lse_)},
                                   State{first_rows(call.out), first_rows(lse)}};
    auto& [out, prefix_lse] = states[0];
    out.dtype = call.out.dtype;
    prefix_->run({first_rows(call.q), call.cache, out, prefix_lse, call.softmax_scale, {}, {}},
                 stream);
    // This comes second, because `out` may be `q`.
    rest_->run({call.q, call.cache, call.out, lse, call.softmax_scale, call.sinks, call.mask},
               stream);
    const auto* limit = reinterpret_cast<const std::int32_t*>(merged_tokens_.device_data());
    merge_on_device({states, states[1], limit}, stream);
  }

 private:
  Plan plan_prefix(const Batch& batch, std::int32_t tokens, Stream stream) {
    const std::int32_t pages = tokens > 0 ? batch.shared_pages : 0;
    std::size_t sharer = 0;
    while (tokens > 0 && batch.query_offsets[sharer + 1] == 0) ++sharer;
    const std::array query_offsets = {0, tokens};
    const std::array kv_lengths = {pages * page_size_};
    const std::array page_offsets = {batch.page_offsets[sharer],
                                     batch.page_offsets[sharer] + pages};
    return prefix_->plan({query_offsets, kv_lengths, page_offsets, batch.page_ids}, stream);
  }

  Plan plan_rest(const Batch& batch, Stream stream) {
    std::vector<std::int32_t> kv_lengths(batch.kv_lengths.size());
    std::vector<std::int32_t> page_offsets = {0};
    std::vector<std::int32_t> page_ids;
    for (std::size_t i = 0; i < kv_lengths.size(); ++i) {
      if (batch.query_offsets[i + 1] > batch.query_offsets[i]) {
        kv_lengths[i] = batch.kv_lengths[i] - batch.shared_pages * page_size_;
        const auto ids = batch.page_ids.begin();
        page_ids.insert(page_ids.end(), ids + batch.page_offsets[i] + batch.shared_pages,
                        ids + batch.page_offsets[i + 1]);
      }
      page_offsets.push_back(static_cast<std::int32_t>(page_ids.size()));
    }
    return rest_->plan({batch.query_offsets, kv_lengths, page_offsets, page_ids}, stream);
  }

  std::shared_ptr<const device::Driver> driver_;
  int page_size_;
  std::unique_ptr<Backend> prefix_;
  std::unique_ptr<Backend> rest_;
  device::Tensor prefix_out_;  ///< as wide as any output on this device
  device::Tensor prefix_lse_;
  device::Tensor rest_lse_;  ///< for a caller who wants no LSE
  device::StagedBuffer merged_tokens_;
};

}  // namespace

std::unique_ptr<Backend> make_cascade_backend(const CacheSpec& spec, const Options& options) {
  return std::make_unique<CascadeBackend>(spec, options);
}

}  // namespace octavo::attention
