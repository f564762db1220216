#include "attention/validate.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::attention {
namespace {

/// Leaves kernels room to step past the last key or row in 32-bit arithmetic.
constexpr int max_length = 1 << 30;

void check_offsets(const char* name, std::span<const std::int32_t> offsets, std::size_t requests) {
  require(offsets.size() == requests + 1, "attention.plan: ", requests, " kv_lengths need ",
          requests + 1, " ", name, ", but there are ", offsets.size());
  require(offsets[0] >= 0, "attention.plan: ", name, " start at ", offsets[0]);
  for (std::size_t i = 0; i < requests; ++i) {
    require(offsets[i] <= offsets[i + 1], "attention.plan: ", name, " fall from ", offsets[i],
            " to ", offsets[i + 1], " at request ", i);
  }
}

void check_pages(std::size_t request, std::span<const std::int32_t> pages, std::int32_t kv_length,
                 const CacheSpec& spec) {
  require(kv_length >= 0 && kv_length <= max_length, "attention.plan: request ", request,
          " has a kv length of ", kv_length, ", outside 0 to 2^30");
  require(kv_length <= std::ssize(pages) * spec.page_size, "attention.plan: request ", request,
          " has ", kv_length, " keys, but its ", pages.size(), " pages hold only ",
          std::ssize(pages) * spec.page_size);
  // Pages past the last key are padding and never read. As unsigned, a negative id is too large.
  const auto used = pages.first(ceil_div(std::int64_t{kv_length}, spec.page_size));
  std::uint32_t largest = 0;
  for (const std::int32_t page : used)
    largest = std::max(largest, static_cast<std::uint32_t>(page));
  require(largest < spec.num_pages, "attention.plan: request ", request, " names page ",
          static_cast<std::int32_t>(largest), ", but the cache has ", spec.num_pages, " pages");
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

}  // namespace

void validate_options(const CacheSpec& spec, const Options& options) {
  require(size_of(spec.dtype) <= 2 && spec.num_pages > 0 && spec.page_size > 0 &&
              spec.num_kv_heads > 0 && spec.head_dim > 0,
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
}

void validate_batch(const Batch& batch, const CacheSpec& spec, const Limits& limits) {
  const std::size_t requests = batch.kv_lengths.size();
  check_offsets("query_offsets", batch.query_offsets, requests);
  check_offsets("page_offsets", batch.page_offsets, requests);
  require(batch.query_offsets[0] == 0, "attention.plan: query_offsets start at ",
          batch.query_offsets[0], ", not at 0");
  require(batch.page_offsets.back() <= std::ssize(batch.page_ids), "attention.plan: page_offsets ",
          "end at ", batch.page_offsets.back(), ", but there are ", batch.page_ids.size(),
          " page_ids");

  const auto check_limit = [](const char* name, std::int64_t count, int limit) {
    require(count <= limit, "attention.plan: the batch has ", count, " ", name, ", but max_", name,
            " is ", limit, "; raise that limit");
  };
  check_limit("requests", std::ssize(batch.kv_lengths), limits.max_requests);
  check_limit("query_tokens", batch.query_offsets.back(), limits.max_query_tokens);
  check_limit("page_ids", batch.page_offsets.back() - batch.page_offsets[0], limits.max_page_ids);

  for (std::size_t i = 0; i < requests; ++i) {
    const std::int32_t first = batch.page_offsets[i];
    check_pages(i, batch.page_ids.subspan(first, batch.page_offsets[i + 1] - first),
                batch.kv_lengths[i], spec);
  }
}

void validate_call(const Call& call, const CacheSpec& spec, int num_heads) {
  const CacheSpec given = call.cache.spec();
  require(given == spec, "attention.run: the cache is ", given, ", but the plan is for ", spec);
  check_rows("attention.run", "q", call.q, num_heads, spec, /*may_be_fp8=*/true);
  check_rows("attention.run", "out", call.out, num_heads, spec);
  require(call.out.shape[0] == call.q.shape[0] &&
              (call.out.dtype == call.q.dtype || call.q.dtype == DType::e4m3),
          "attention.run: q is ", call.q, ", but out is ", call.out);
  require(std::isfinite(call.softmax_scale) && call.softmax_scale > 0,
          "attention.run: softmax_scale is ", call.softmax_scale,
          ", but it must be positive and finite");
  const TensorView& lse = call.lse;
  require(!lse || (lse.rank == 2 && lse.shape[0] == call.q.shape[0] && lse.shape[1] == num_heads &&
                   lse.dtype == DType::f32 && lse.device == spec.device),
          "attention.run: lse must be float32[", call.q.shape[0], ", ", num_heads, "] on ",
          spec.device, ", but it is ", lse);
  require(lse.elements() == 0 || lse.data != nullptr, "attention.run: lse has no data");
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
  if (spec.device.is_cuda()) return;  // reading the slots would wait for the device
  const std::int64_t capacity = spec.num_pages * spec.page_size;
  for (std::int64_t token = 0; token < tokens; ++token) {
    const std::int64_t slot = slots.as<std::int64_t>()[token * slots.strides[0]];
    require(slot < capacity, "attention.append: token ", token, " names slot ", slot,
            ", but the cache has ", capacity, " slots");
  }
}

}  // namespace octavo::attention
