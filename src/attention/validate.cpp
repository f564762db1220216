#include "attention/validate.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "attention/batch_view.h"
#include "attention/work_list.h"
#include "core/aliasing.h"
#include "core/check.h"
#include "core/integer.h"

namespace octavo::attention {
namespace {

void check_offsets(const char* name, std::span<const std::int32_t> offsets, std::size_t requests) {
  require(offsets.size() == requests + 1, "attention.plan: ", requests, " requests need ",
          requests + 1, " ", name, ", but there are ", offsets.size());
  require(offsets[0] >= 0, "attention.plan: ", name, " start at ", offsets[0]);
  for (std::size_t i = 0; i < requests; ++i) {
    require(offsets[i] <= offsets[i + 1], "attention.plan: ", name, " fall from ", offsets[i],
            " to ", offsets[i + 1], " at request ", i);
  }
}

void check_limit(const char* name, std::int64_t count, int limit) {
  require(count <= limit, "attention.plan: the batch has ", count, " ", name, ", but max_", name,
          " is ", limit, "; raise that limit");
}

void check_queries(std::span<const std::int32_t> offsets, std::size_t requests,
                   const Limits& limits) {
  check_offsets("query_offsets", offsets, requests);
  require(offsets[0] == 0, "attention.plan: query_offsets start at ", offsets[0], ", not at 0");
  check_limit("requests", static_cast<std::int64_t>(requests), limits.max_requests);
  check_limit("query_tokens", offsets.back(), limits.max_query_tokens);
}

void check_kv_length(std::size_t request, std::int32_t kv_length) {
  require(kv_length >= 0 && kv_length <= max_length, "attention.plan: request ", request,
          " has a kv length of ", kv_length, ", outside 0 to 2^30");
}

/// As unsigned, so that a negative id is the largest. Without AVX2, this is much of a plan's time.
#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
std::uint32_t
largest_of(std::span<const std::int32_t> ids) {
  std::uint32_t largest = 0;
  for (const std::int32_t id : ids) largest = std::max(largest, static_cast<std::uint32_t>(id));
  return largest;
}

/// Returns the pages that a cache needs for the request.
std::int64_t check_pages(std::size_t request, std::span<const std::int32_t> pages,
                         std::int32_t kv_length, const CacheSpec& spec) {
  check_kv_length(request, kv_length);
  require(kv_length <= std::ssize(pages) * spec.page_size, "attention.plan: request ", request,
          " has ", kv_length, " keys, but its ", pages.size(), " pages hold only ",
          std::ssize(pages) * spec.page_size);
  // Pages past the last key are padding and never read.
  const auto used = pages.first(ceil_div(std::int64_t{kv_length}, spec.page_size));
  const std::uint32_t largest = largest_of(used);
  const auto id = static_cast<std::int32_t>(largest);
  require(spec.num_pages == 0 || largest < spec.num_pages, "attention.plan: request ", request,
          " names page ", id, ", but the cache has ", spec.num_pages, " pages");
  require(id >= 0, "attention.plan: request ", request, " names page ", id);
  return used.empty() ? 0 : std::int64_t{id} + 1;
}

/// Requests without query tokens read nothing, so they need not share.
void check_shared_pages(const Batch& batch, const CacheSpec& spec, const Limits& limits) {
  const int count = batch.shared_pages;
  require(count >= 0, "attention.plan: shared_pages is ", count);
  if (count == 0) return;
  check_limit("cascade_tokens", batch.query_offsets.back(), limits.max_cascade_tokens);
  const std::int64_t keys = std::int64_t{count} * spec.page_size;
  std::span<const std::int32_t> shared;
  for (std::size_t i = 0; i < batch.kv_lengths.size(); ++i) {
    const int tokens = batch.query_offsets[i + 1] - batch.query_offsets[i];
    if (tokens == 0) continue;
    require(batch.kv_lengths[i] - tokens >= keys, "attention.plan: ", count, " shared_pages hold ",
            keys, " keys, but the query of request ", i, " starts at position ",
            batch.kv_lengths[i] - tokens);
    const auto own = batch.page_ids.subspan(batch.page_offsets[i], count);
    if (shared.empty()) shared = own;
    require(std::ranges::equal(own, shared), "attention.plan: the first ", count,
            " pages of request ", i, " are not the shared_pages of the requests before it");
  }
}

void check_scoring(const Options& options) {
  require(std::isfinite(options.soft_cap) && options.soft_cap >= 0, "attention: soft_cap is ",
          options.soft_cap, ", but it must be positive and finite, or 0 for no cap");
  const std::vector<float>& slopes = options.alibi_slopes;
  require(slopes.empty() || std::ssize(slopes) == options.num_heads, "attention: there are ",
          slopes.size(), " alibi_slopes for ", options.num_heads, " heads");
  for (const float slope : slopes) {
    require(std::isfinite(slope), "attention: alibi_slopes hold ", slope);
  }
}

/// The pass over the shared pages knows no token's position.
void check_cascade(const CacheSpec& spec, const Options& options) {
  const int tokens = options.limits.max_cascade_tokens;
  require(tokens >= 0 && tokens <= options.limits.max_query_tokens,
          "attention: max_cascade_tokens is ", tokens, ", outside 0 to max_query_tokens");
  // The rows of all levels' results are numbered in an int.
  constexpr std::int64_t most_tokens = (std::int64_t{1} << 31) / (Level::most + 1);
  require(tokens <= most_tokens, "attention: max_cascade_tokens is ", tokens,
          ", but it can be at most ", most_tokens);
  const auto refuse = [&](bool asked, const char* what) {
    require(tokens == 0 || !asked, "attention: a cascade (max_cascade_tokens) cannot have ", what);
  };
  refuse(spec.is_ragged(), "ragged K and V");
  refuse(options.window > 0, "a window");
  refuse(!options.alibi_slopes.empty(), "alibi_slopes");
  refuse(options.custom_mask == CustomMask::full, "a full custom_mask");
}

void check_lse(const char* operation, const TensorView& lse, const TensorView& rows) {
  require(lse.rank == 2 && lse.shape[0] == rows.shape[0] && lse.shape[1] == rows.shape[1] &&
              lse.dtype == DType::f32 && lse.device == rows.device,
          operation, ": lse must be float32[", rows.shape[0], ", ", rows.shape[1], "] on ",
          rows.device, ", but it is ", lse);
  require(lse.elements() == 0 || lse.data != nullptr, operation, ": lse has no data");
}

void check_sinks(const TensorView& sinks, const TensorView& q) {
  require(sinks.rank == 1 && sinks.shape[0] == q.shape[1] && sinks.dtype == DType::f32 &&
              sinks.device == q.device,
          "attention.run: sinks must be float32[", q.shape[1], "] on ", q.device, ", but they are ",
          sinks);
  require(sinks.data != nullptr, "attention.run: sinks have no data");
}

void check_mask(const TensorView& mask, CustomMask kind, const TensorView& q) {
  if (kind == CustomMask::none) {
    require(!mask, "attention.run: there is a mask, but the options have no custom_mask");
    return;
  }
  require(static_cast<bool>(mask),
          "attention.run: the options have a custom_mask, but there is no mask");
  require(mask.rank == 2 && mask.shape[0] == q.shape[0] && mask.dtype == DType::boolean &&
              mask.device == q.device,
          "attention.run: mask must be bool[", q.shape[0], ", columns] on ", q.device,
          ", but it is ", mask);
  require(mask.elements() == 0 || mask.data != nullptr, "attention.run: mask has no data");
}

/// Checks a [tokens, heads, head_dim] argument.
void check_rows(const char* operation, const char* name, const TensorView& rows, int heads,
                const CacheSpec& spec, bool may_be_fp8 = false) {
  require(rows.rank == 3 && rows.shape[1] == heads && rows.shape[2] == spec.head_dim &&
              rows.device == spec.device,
          operation, ": ", name, " must be [tokens, ", heads, ", ", spec.head_dim, "] on ",
          spec.device, ", but it is ", rows);
  require(rows.dtype == DType::bf16 || rows.dtype == DType::f16 || rows.dtype == DType::f32 ||
              (may_be_fp8 && rows.dtype == DType::e4m3),
          operation, ": ", name, " must be ", may_be_fp8 ? "fp8_e4m3, " : "",
          "bfloat16, float16 or float32, but it is ", rows.dtype);
  if (rows.shape[0] == 0) return;
  require(rows.data != nullptr, operation, ": ", name, " has no data");
  require(rows.strides[2] == 1, operation, ": the head_dim of ", name,
          " must be contiguous, but its stride is ", rows.strides[2]);
}

struct Named {
  const char* name;
  const TensorView& view;
};

/// What a call writes may share memory neither with itself nor with the `others`.
void check_written(const char* operation, Named written, std::initializer_list<Named> others) {
  require(!overlaps_itself(written.view), operation, ": elements of ", written.name,
          " share memory, as after expand; give it memory of its own");
  for (const Named& other : others) {
    require(!overlap(written.view, other.view), operation, ": ", written.name, " overlaps ",
            other.name, "; give it memory of its own");
  }
}

/// A result may take the place of an input exactly, but not partly.
void check_in_place(const char* operation, Named written, Named read) {
  if (!are_same(written.view, read.view)) check_written(operation, written, {read});
}

}  // namespace

void validate_options(const CacheSpec& spec, const Options& options) {
  const bool has_slots =
      spec.is_ragged() ? spec.num_pages == 0 : spec.num_pages >= 0 && spec.page_size > 0;
  require(is_cache_format(spec.dtype) && has_slots && spec.num_kv_heads > 0 && spec.head_dim > 0,
          "attention: a cache has an 8-bit or 16-bit format and no empty axis, unlike ", spec);
  require(options.num_heads > 0 && options.num_heads % spec.num_kv_heads == 0,
          "attention: num_heads is ", options.num_heads,
          ", which is not a positive multiple of the cache's ", spec.num_kv_heads, " KV heads");
  require(options.window >= 0, "attention: window is ", options.window,
          "; give the number of keys a token sees, or 0 for no window");
  const Limits& limits = options.limits;
  require(limits.max_requests > 0 && limits.max_query_tokens > 0 && limits.max_page_ids > 0,
          "attention: max_requests, max_query_tokens and max_page_ids must be positive, but are ",
          limits.max_requests, ", ", limits.max_query_tokens, " and ", limits.max_page_ids);
  require(limits.max_query_tokens <= max_length / options.num_heads, "attention: max_query_tokens ",
          "is ", limits.max_query_tokens, ", but ", options.num_heads, " heads allow at most ",
          max_length / options.num_heads);
  require(options.kernels != Kernels::reference || !spec.device.is_cuda(),
          "attention: the reference kernels run on the CPU, but the cache is on ", spec.device);
  require(!options.batch_invariant || options.math == Math::exact,
          "attention: fast math depends on the batch, so batch_invariant needs exact math");
  check_scoring(options);
  check_cascade(spec, options);
}

std::int64_t validate_batch(const Batch& batch, const CacheSpec& spec, const Limits& limits) {
  require(!spec.is_ragged(), "attention.plan: K and V are ragged, ", spec, "; call plan_ragged");
  const std::size_t requests = batch.kv_lengths.size();
  check_queries(batch.query_offsets, requests, limits);
  check_offsets("page_offsets", batch.page_offsets, requests);
  require(batch.page_offsets.back() <= std::ssize(batch.page_ids), "attention.plan: page_offsets ",
          "end at ", batch.page_offsets.back(), ", but there are ", batch.page_ids.size(),
          " page_ids");
  check_limit("page_ids", batch.page_offsets.back() - batch.page_offsets[0], limits.max_page_ids);

  std::int64_t needed = 0;
  for (std::size_t i = 0; i < requests; ++i) {
    const std::int32_t first = batch.page_offsets[i];
    const auto pages = batch.page_ids.subspan(first, batch.page_offsets[i + 1] - first);
    needed = std::max(needed, check_pages(i, pages, batch.kv_lengths[i], spec));
  }
  check_shared_pages(batch, spec, limits);
  return needed;
}

void validate_ragged_batch(const RaggedBatch& batch, const CacheSpec& spec, const Limits& limits) {
  require(spec.is_ragged(), "attention.plan_ragged: the cache is paged, ", spec, "; call plan");
  const std::size_t requests = std::max<std::size_t>(batch.query_offsets.size(), 1) - 1;
  check_queries(batch.query_offsets, requests, limits);
  check_offsets("kv_offsets", batch.kv_offsets, requests);
  require(batch.kv_lengths.empty() || batch.kv_lengths.size() == requests, "attention.plan: there ",
          "are ", batch.kv_lengths.size(), " kv_lengths for ", requests, " requests");
  for (std::size_t i = 0; i < requests; ++i) {
    const std::int32_t rows = batch.kv_offsets[i + 1] - batch.kv_offsets[i];
    check_kv_length(i, batch.keys_of(i));
    require(batch.keys_of(i) <= rows, "attention.plan: request ", i, " has ", batch.keys_of(i),
            " keys, but kv_offsets give it ", rows, " rows");
  }
}

void validate_run(const TensorView& q, const KvCache& cache, const TensorView& out,
                  const RunOptions& run, const CacheSpec& spec, const Options& options) {
  CacheSpec given = cache.spec();
  if (spec.num_pages == 0) given.num_pages = 0;
  require(given == spec, "attention.run: the cache is ", given, ", but the plan is for ", spec);
  check_rows("attention.run", "q", q, options.num_heads, spec, /*may_be_fp8=*/true);
  check_rows("attention.run", "out", out, options.num_heads, spec);
  require(out.shape[0] == q.shape[0] && (out.dtype == q.dtype || q.dtype == DType::e4m3),
          "attention.run: q is ", q, ", but out is ", out);
  const float scale = run.softmax_scale.value_or(1);
  require(std::isfinite(scale) && scale > 0, "attention.run: softmax_scale is ", scale,
          ", but it must be positive and finite");
  if (run.lse) check_lse("attention.run", run.lse, q);
  if (run.sinks) check_sinks(run.sinks, q);
  check_mask(run.mask, options.custom_mask, q);
  for (const Named& written : {Named{"out", out}, Named{"lse", run.lse}}) {
    check_written("attention.run", written,
                  {{"k", cache.k}, {"v", cache.v}, {"sinks", run.sinks}, {"mask", run.mask}});
  }
  check_written("attention.run", {"lse", run.lse}, {{"out", out}, {"q", q}});
  check_in_place("attention.run", {"out", out}, {"q", q});
}

void validate_merge(std::span<const State> parts, const State& merged) {
  require(!parts.empty() && parts.size() <= max_merged_states, "attention.merge: there are ",
          parts.size(), " states, outside 1 to ", max_merged_states);
  const TensorView& out = merged.out;
  require(out.rank == 3 && out.shape[1] <= max_length && out.shape[2] <= max_length,
          "attention.merge: out must be [tokens, heads, head_dim], but it is ", out);
  const auto heads = static_cast<int>(out.shape[1]);
  const CacheSpec like{.device = out.device, .head_dim = static_cast<int>(out.shape[2])};
  check_rows("attention.merge", "out", out, heads, like);
  if (merged.lse) check_lse("attention.merge", merged.lse, out);
  for (const State& part : parts) {
    check_rows("attention.merge", "each state's out", part.out, heads, like);
    require(part.out.shape[0] == out.shape[0] && part.out.dtype == out.dtype,
            "attention.merge: out is ", out, ", but a state's is ", part.out);
    check_lse("attention.merge", part.lse, out);
    check_in_place("attention.merge", {"out", out}, {"a state's out", part.out});
    check_in_place("attention.merge", {"lse", merged.lse}, {"a state's lse", part.lse});
    check_written("attention.merge", {"out", out}, {{"a state's lse", part.lse}});
    check_written("attention.merge", {"lse", merged.lse}, {{"a state's out", part.out}});
  }
  check_written("attention.merge", {"out", out}, {{"lse", merged.lse}});
}

void validate_append(const KvCache& cache, const TensorView& k, const TensorView& v,
                     const TensorView& slots) {
  const CacheSpec spec = cache.spec();
  check_rows("attention.append", "k", k, spec.num_kv_heads, spec);
  check_rows("attention.append", "v", v, spec.num_kv_heads, spec);
  const std::int64_t tokens = k.shape[0];
  require(v.shape[0] == tokens && v.dtype == k.dtype, "attention.append: k is ", k, ", but v is ",
          v);
  require(slots.rank == 1 && slots.shape[0] == tokens && slots.dtype == DType::i64 &&
              slots.device == spec.device,
          "attention.append: slots must be int64[", tokens, "] on ", spec.device, ", but it is ",
          slots);
  require(tokens == 0 || slots.data != nullptr, "attention.append: slots has no data");
  check_written("attention.append", {"the cache's k", cache.k}, {{"its v", cache.v}});
  if (spec.device.is_cuda()) return;  // reading the slots would wait for the device
  const std::int64_t capacity = cache.k.shape[0] * std::max(spec.page_size, 1);
  for (std::int64_t token = 0; token < tokens; ++token) {
    const std::int64_t slot = slots.as<std::int64_t>()[token * slots.strides[0]];
    require(slot < capacity, "attention.append: token ", token, " names slot ", slot,
            ", but the cache has ", capacity, " slots");
  }
}

}  // namespace octavo::attention
