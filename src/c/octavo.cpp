// The C API: turns its structs into the C++ ones, and exceptions into status codes.

#include "octavo/octavo.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <vector>

#include "core/check.h"
#include "octavo/attention.h"

struct octavo_attention {  // NOLINT(readability-identifier-naming)
  octavo::attention::Attention attention;
  std::string kernels = attention.kernels();
};

namespace octavo {
namespace {

static_assert(OCTAVO_E4M3 == static_cast<int>(DType::e4m3) &&
              OCTAVO_BOOL == static_cast<int>(DType::boolean));
static_assert(OCTAVO_MASK_FULL == static_cast<int>(attention::CustomMask::full));

/// Of fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 1024> last_error = {};

octavo_status report(octavo_status status, const std::exception& error) {
  std::snprintf(last_error.data(), last_error.size(), "%s", error.what());
  return status;
}

template <class Call>
octavo_status guarded(const Call& call) noexcept {
  try {
    call();
    return OCTAVO_OK;
  } catch (const InvalidArgument& error) {
    return report(OCTAVO_INVALID_ARGUMENT, error);
  } catch (const OutOfMemory& error) {
    return report(OCTAVO_OUT_OF_MEMORY, error);
  } catch (const std::bad_alloc& error) {
    return report(OCTAVO_OUT_OF_MEMORY, error);
  } catch (const DeviceError& error) {
    return report(OCTAVO_DEVICE_ERROR, error);
  } catch (const std::exception& error) {
    return report(OCTAVO_INTERNAL_ERROR, error);
  }
}

template <class T>
T& given(T* pointer, const char* name) {
  if (pointer == nullptr) fail("octavo: ", name, " is NULL");
  return *pointer;
}

template <class T>
std::span<const T> array(const T* data, std::int64_t count, const char* name) {
  require(count >= 0, "octavo: there are ", count, " ", name);
  require(data != nullptr || count == 0, "octavo: ", name, " is NULL");
  return {data, static_cast<std::size_t>(count)};
}

DType dtype_of(std::int32_t code) {
  require(code >= 0 && code <= OCTAVO_BOOL, "octavo: ", code, " is no dtype");
  return static_cast<DType>(code);
}

Device from_c(octavo_device device) {
  return device.cuda ? Device::cuda(device.index) : Device::cpu();
}

TensorView from_c(const octavo_tensor& tensor) {
  const int rank = tensor.rank;
  require(rank >= 0 && rank <= 4, "octavo: a tensor's rank is ", rank, ", outside 0 to 4");
  TensorView view{tensor.data, dtype_of(tensor.dtype), from_c(tensor.device), rank};
  const bool dense =
      std::all_of(tensor.strides, tensor.strides + rank, [](auto s) { return s == 0; });
  std::int64_t elements = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = dense ? elements : tensor.strides[axis];
    require(
        tensor.shape[axis] >= 0 && !__builtin_mul_overflow(elements, tensor.shape[axis], &elements),
        "octavo: axis ", axis, " of a tensor has the size ", tensor.shape[axis]);
  }
  return view;
}

template <class T>
T unless_zero(T value, T otherwise) {
  return value == 0 ? otherwise : value;
}

KvCache from_c(const octavo_kv_cache& cache) {
  return {.k = from_c(cache.k),
          .v = from_c(cache.v),
          .k_scale = {unless_zero(cache.k_scale, 1.0F), from_c(cache.k_head_scales)},
          .v_scale = {unless_zero(cache.v_scale, 1.0F), from_c(cache.v_head_scales)}};
}

CacheSpec from_c(const octavo_cache_spec& spec) {
  return {from_c(spec.device), dtype_of(spec.dtype), spec.num_pages,
          spec.page_size,      spec.num_kv_heads,    spec.head_dim};
}

attention::Options from_c(const octavo_options& options) {
  using attention::Kernels, attention::Math;
  require(options.custom_mask >= 0 && options.custom_mask <= OCTAVO_MASK_FULL,
          "octavo: ", options.custom_mask, " is no custom_mask");
  const auto slopes =
      array(options.alibi_slopes, options.alibi_slopes ? options.num_heads : 0, "alibi_slopes");
  const attention::Limits usual;
  return {.num_heads = options.num_heads,
          .causal = !options.non_causal,
          .window = options.window,
          .soft_cap = options.soft_cap,
          .alibi_slopes = {slopes.begin(), slopes.end()},
          .custom_mask = static_cast<attention::CustomMask>(options.custom_mask),
          .allow_splits = !options.no_splits,
          .math = options.fast_math ? Math::fast : Math::exact,
          .kernels = options.reference_kernels ? Kernels::reference : Kernels::automatic,
          .limits = {unless_zero(options.max_requests, usual.max_requests),
                     unless_zero(options.max_query_tokens, usual.max_query_tokens),
                     unless_zero(options.max_page_ids, usual.max_page_ids),
                     options.max_cascade_tokens}};
}

std::span<const std::int32_t> offsets(const std::int32_t* data, std::int32_t requests,
                                      const char* name) {
  require(requests >= 0, "octavo: there are ", requests, " requests");
  return array(data, std::int64_t{requests} + 1, name);
}

attention::Batch from_c(const octavo_batch& batch) {
  return {offsets(batch.query_offsets, batch.requests, "query_offsets"),
          array(batch.kv_lengths, batch.requests, "kv_lengths"),
          offsets(batch.page_offsets, batch.requests, "page_offsets"),
          array(batch.page_ids, batch.num_page_ids, "page_ids"), batch.shared_pages};
}

attention::RaggedBatch from_c(const octavo_ragged_batch& batch) {
  return {offsets(batch.query_offsets, batch.requests, "query_offsets"),
          offsets(batch.kv_offsets, batch.requests, "kv_offsets"),
          array(batch.kv_lengths, batch.kv_lengths ? batch.requests : 0, "kv_lengths")};
}

template <class T>
std::optional<T> unless_zero(T value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

attention::DeviceBatch from_c(const octavo_device_batch& batch) {
  return {.query_offsets = from_c(batch.query_offsets),
          .kv_lengths = from_c(batch.kv_lengths),
          .page_ids = from_c(batch.page_ids),
          .page_offsets = from_c(batch.page_offsets),
          .table_rows = from_c(batch.table_rows),
          .kv_offsets = from_c(batch.kv_offsets),
          .common_pages = from_c(batch.common_pages),
          .num_pages = unless_zero(batch.num_pages),
          .query_tokens = unless_zero(batch.query_tokens),
          .mask_columns = batch.mask_columns};
}

attention::RunOptions from_c(const octavo_run_options& options) {
  return {.softmax_scale = unless_zero(options.softmax_scale),
          .lse = from_c(options.lse),
          .allow_padding = options.allow_padding,
          .sinks = from_c(options.sinks),
          .mask = from_c(options.mask)};
}

attention::State from_c(const octavo_state& state) {
  return {from_c(state.out), from_c(state.lse)};
}

template <class T>
auto read(const T* pointer, const char* name) {
  return from_c(given(pointer, name));
}

}  // namespace
}  // namespace octavo

using octavo::given, octavo::guarded, octavo::read;

const char* octavo_last_error() { return octavo::last_error.data(); }

const char* octavo_version() { return OCTAVO_VERSION; }

octavo_status octavo_append(const octavo_kv_cache* cache, const octavo_tensor* k,
                            const octavo_tensor* v, const octavo_tensor* slots, void* stream) {
  return guarded([&] {
    octavo::attention::append(read(cache, "cache"), read(k, "k"), read(v, "v"),
                              read(slots, "slots"), {stream});
  });
}

octavo_status octavo_merge(const octavo_state* parts, int32_t count, const octavo_state* merged,
                           void* stream) {
  return guarded([&] {
    std::vector<octavo::attention::State> states;
    for (const octavo_state& part : octavo::array(parts, count, "parts"))
      states.push_back(octavo::from_c(part));
    octavo::attention::merge(states, read(merged, "merged"), {stream});
  });
}

octavo_status octavo_attention_create(const octavo_cache_spec* spec, const octavo_options* options,
                                      octavo_attention** attention) {
  return guarded([&] {
    given(attention, "attention") = nullptr;
    *attention = new octavo_attention{{read(spec, "spec"), read(options, "options")}};
  });
}

octavo_status octavo_attention_create_batch_invariant(const octavo_cache_spec* spec,
                                                      const octavo_options* options,
                                                      octavo_attention** attention) {
  return guarded([&] {
    given(attention, "attention") = nullptr;
    auto invariant = read(options, "options");
    invariant.batch_invariant = true;
    *attention = new octavo_attention{{read(spec, "spec"), invariant}};
  });
}

void octavo_attention_destroy(octavo_attention* attention) { delete attention; }

octavo_status octavo_attention_plan(octavo_attention* attention, const octavo_batch* batch,
                                    void* stream) {
  return guarded(
      [&] { given(attention, "attention").attention.plan(read(batch, "batch"), {stream}); });
}

octavo_status octavo_attention_plan_ragged(octavo_attention* attention,
                                           const octavo_ragged_batch* batch, void* stream) {
  return guarded(
      [&] { given(attention, "attention").attention.plan_ragged(read(batch, "batch"), {stream}); });
}

octavo_status octavo_attention_plan_on_device(octavo_attention* attention,
                                              const octavo_device_batch* batch, void* stream) {
  return guarded([&] {
    given(attention, "attention").attention.plan_on_device(read(batch, "batch"), {stream});
  });
}

octavo_status octavo_attention_check(octavo_attention* attention) {
  return guarded([&] { given(attention, "attention").attention.check(); });
}

octavo_status octavo_attention_run(octavo_attention* attention, const octavo_tensor* q,
                                   const octavo_kv_cache* cache, const octavo_tensor* out,
                                   const octavo_run_options* options, void* stream) {
  return guarded([&] {
    given(attention, "attention")
        .attention.run(read(q, "q"), read(cache, "cache"), read(out, "out"),
                       octavo::from_c(options != nullptr ? *options : octavo_run_options{}),
                       {stream});
  });
}

const char* octavo_attention_kernels(const octavo_attention* attention) {
  return attention != nullptr ? attention->kernels.c_str() : "";
}

size_t octavo_attention_workspace_bytes(const octavo_attention* attention) {
  return attention != nullptr ? attention->attention.workspace_bytes() : 0;
}
