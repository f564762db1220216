#include "octavo/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>

#include "attention/backend.h"
#include "attention/device_batch.h"
#include "attention/validate.h"
#include "core/check.h"

namespace octavo::attention {
namespace {

/// Ragged K and V as pages of `page_size` slots that overlap: page p starts at row p.
KvCache paged_view(KvCache ragged, std::int64_t page_size) {
  for (TensorView* half : {&ragged.k, &ragged.v}) {
    const TensorView rows = *half;
    half->rank = 4;
    half->shape = {rows.shape[0], page_size, rows.shape[1], rows.shape[2]};
    half->strides = {rows.strides[0], rows.strides[0], rows.strides[1], rows.strides[2]};
  }
  return ragged;
}

int mask_columns(const Batch& batch, CustomMask mask) {
  int columns = 0;
  for (std::size_t i = 0; i < batch.kv_lengths.size(); ++i) {
    const int tokens = batch.query_offsets[i + 1] - batch.query_offsets[i];
    if (tokens == 0) continue;
    columns = std::max(columns, mask == CustomMask::tree ? tokens : batch.kv_lengths[i]);
  }
  return columns;
}

MaskTable table_of(const TensorView& mask, CustomMask kind) {
  if (!mask) return {};
  return {.data = mask.as<std::uint8_t>(),
          .token_stride = mask.strides[0],
          .column_stride = mask.strides[1],
          .columns = static_cast<int>(std::min<std::int64_t>(mask.shape[1], INT32_MAX)),
          .is_tree = kind == CustomMask::tree};
}

const char* unit_of(const CacheSpec& spec) { return spec.is_ragged() ? " rows" : " pages"; }

std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options) {
  if (options.kernels == Kernels::reference) return reference::make_backend(spec, options);
  return spec.device.is_cuda() ? cuda::make_backend(spec, options)
                               : cpu::make_backend(spec, options);
}

}  // namespace

void append(const KvCache& cache, const TensorView& k, const TensorView& v, const TensorView& slots,
            Stream stream) {
  validate_append(cache, k, v, slots);
  if (slots.shape[0] == 0) return;
  const KvCache pages = cache.k.rank == 3 ? paged_view(cache, 1) : cache;
  if (cache.k.device.is_cuda()) {
    cuda::append(pages, k, v, slots, stream);
  } else {
    cpu::append(pages, k, v, slots);
  }
}

void merge(std::span<const State> parts, const State& merged, Stream stream) {
  validate_merge(parts, merged);
  if (merged.out.elements() == 0) return;
  if (merged.out.device.is_cuda()) {
    cuda::merge({parts, merged}, stream);
  } else {
    cpu::merge({parts, merged});
  }
}

Attention::Attention(const CacheSpec& spec, const Options& options)
    : spec_(spec), options_(options) {
  validate_options(spec, options);
  if (spec.is_ragged()) options_.limits.max_page_ids = options.limits.max_requests;
  backend_ = make_backend(spec, options_);
}

Attention::Attention(Attention&&) noexcept = default;
Attention& Attention::operator=(Attention&&) noexcept = default;
Attention::~Attention() = default;

Plan Attention::plan(const Batch& batch, Stream stream) {
  return adopt(batch, validate_batch(batch, spec_, options_.limits), stream);
}

// Each request gets one page of `paged_view`: the one that starts at its first row.
Plan Attention::plan_ragged(const RaggedBatch& batch, Stream stream) {
  validate_ragged_batch(batch, spec_, options_.limits);
  const auto starts = batch.kv_offsets.first(batch.kv_offsets.size() - 1);
  std::vector<std::int32_t> lengths(starts.size());
  std::vector<std::int32_t> page_offsets(starts.size() + 1);
  std::iota(page_offsets.begin(), page_offsets.end(), 0);
  std::int64_t rows = 0;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    lengths[i] = batch.keys_of(i);
    if (lengths[i] > 0) rows = starts[i] + lengths[i];
  }
  return adopt({batch.query_offsets, lengths, page_offsets, starts}, rows, stream);
}

void Attention::plan_on_device(const DeviceBatch& batch, Stream stream) {
  const BatchView view = view_of(batch, spec_, options_);
  // A captured plan is for the runs that are captured after it.
  if (!backend_->is_capturing(stream)) require_captured_runs_have(view.num_pages);
  const int tokens = backend_->plan_on_device(view, stream);
  needs_ = Needs{.tokens = batch.query_tokens.value_or(tokens),
                 .pages = view.num_pages,
                 .mask_columns = batch.mask_columns,
                 .allows_padding = true};
}

void Attention::check() {
  if (const Fault fault = backend_->take_fault()) fail(describe(fault, spec_));
}

void Attention::require_captured_runs_have(std::int64_t pages) const {
  require(pages <= captured_pages_.value_or(pages), "attention.plan: the batch needs ", pages,
          unit_of(spec_), " of K and V, but a run was captured in a CUDA graph with ",
          captured_pages_.value_or(0));
}

Plan Attention::adopt(const Batch& batch, std::int64_t pages, Stream stream) {
  require_captured_runs_have(pages);
  Plan plan = backend_->plan(batch, stream);
  plan.kernels = backend_->name();
  plan.requests = static_cast<int>(batch.kv_lengths.size());
  plan.query_tokens = batch.query_offsets.back();
  const CustomMask mask = options_.custom_mask;
  needs_ = Needs{.tokens = plan.query_tokens,
                 .pages = pages,
                 .mask_columns = mask == CustomMask::none ? 0 : mask_columns(batch, mask)};
  return plan;
}

void Attention::run(const TensorView& q, const KvCache& cache, const TensorView& out,
                    const RunOptions& options, Stream stream) {
  if (!needs_) fail("attention.run: there is no plan yet; call plan first");
  validate_run(q, cache, out, options, spec_, options_);
  const std::int64_t spare_rows = q.shape[0] - needs_->tokens;
  const bool allows_padding = options.allow_padding || needs_->allows_padding;
  require(spare_rows == 0 || (spare_rows > 0 && allows_padding), "attention.run: q has ",
          q.shape[0], " tokens, but the plan's query_offsets end at ", needs_->tokens,
          spare_rows > 0 ? "; set allow_padding if the rest is padding" : "");
  const std::int64_t pages = cache.k.shape[0];
  require(pages >= needs_->pages, "attention.run: the plan needs ", needs_->pages, unit_of(spec_),
          " of K and V, but k is ", cache.k);
  require(!options.mask || options.mask.shape[1] >= needs_->mask_columns,
          "attention.run: the plan needs ", needs_->mask_columns,
          " columns of the mask, but it is ", options.mask);
  if (q.shape[0] == 0) return;

  const float default_scale = 1.0F / std::sqrt(static_cast<float>(spec_.head_dim));
  backend_->run(
      {.q = q,
       .cache = spec_.is_ragged() ? paged_view(cache, std::max<std::int64_t>(pages, 1)) : cache,
       .out = out,
       .lse = options.lse,
       .softmax_scale = options.softmax_scale.value_or(default_scale),
       .sinks = options.sinks,
       .mask = table_of(options.mask, options_.custom_mask)},
      stream);
  if (spec_.num_pages == 0 && backend_->is_capturing(stream)) {
    captured_pages_ = std::min(pages, captured_pages_.value_or(pages));
  }
}

std::string Attention::kernels() const { return backend_->name(); }

std::size_t Attention::workspace_bytes() const { return backend_->workspace_bytes(); }

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  return out << plan.kernels << ": " << plan.requests << " requests, " << plan.query_tokens
             << " query tokens; " << plan.narrow_tiles << " narrow and " << plan.wide_tiles
             << " wide tiles, " << plan.splits << " splits, on " << plan.workers << " workers";
}

}  // namespace octavo::attention
