// octavo._core.attention: what `octavo.attention` wraps. Streams cross as integers.

#include "octavo/attention.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <mutex>
#include <variant>

#include "core/check.h"
#include "gil.h"
#include "module.h"
#include "tensor.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using attention::Options;
using attention::Plan;

Stream stream_at(std::uintptr_t address) { return {std::bit_cast<void*>(address)}; }

std::optional<int> cuda_index_of(Device device) {
  return device.is_cuda() ? std::optional(device.index) : std::nullopt;
}

BorrowedTensor borrow_optional(nb::handle array, const char* name, Access access) {
  return array.is_none() ? BorrowedTensor() : BorrowedTensor::for_call(array, name, access);
}

/// A `KvCache` that keeps its arrays alive, and follows them if they move.
class BorrowedCache {
 public:
  BorrowedCache(nb::handle k, nb::handle v, bool head_major, nb::handle k_scale, nb::handle v_scale,
                const std::optional<std::string>& dtype)
      : k_(k, "kv_cache: k", Access::write, format_of(dtype)),
        v_(v, "kv_cache: v", Access::write, format_of(dtype)),
        k_scale_(hold_scale(k_scale, "kv_cache: k_scale")),
        v_scale_(hold_scale(v_scale, "kv_cache: v_scale")),
        head_major_(head_major),
        spec_(locate().spec()) {}

  /// Good until the Python call ends.
  KvCache view() const {
    const KvCache cache = locate();
    require(cache.k.device == spec_.device, "kv_cache: k has moved from ", spec_.device, " to ",
            cache.k.device, "; make a new KvCache");
    return cache;
  }

  const CacheSpec& spec() const { return spec_; }

 private:
  using HeldScale = std::variant<float, HeldArray>;

  static std::optional<DType> format_of(const std::optional<std::string>& dtype) {
    return dtype ? std::optional(parse_dtype(*dtype)) : std::nullopt;
  }

  static HeldScale hold_scale(nb::handle scale, const char* name) {
    if (nb::isinstance<nb::float_>(scale)) return nb::cast<float>(scale);
    return HeldArray(scale, name, Access::read);
  }

  static Scale locate_scale(const HeldScale& scale, const TensorView& k) {
    if (const float* value = std::get_if<float>(&scale)) return {.value = *value};
    TensorView heads = std::get<HeldArray>(scale).view();
    if (heads.rank == 1 && heads.shape[0] == 1) {  // one scale for all heads, read on the device
      heads.shape[0] = k.shape[std::max(k.rank - 2, 0)];
      heads.strides[0] = 0;
    }
    return {.per_head = heads};
  }

  KvCache locate() const {
    KvCache cache;
    cache.k = k_.view();
    cache.v = v_.view();
    if (head_major_) {
      const int rank = cache.k.rank;
      require((rank == 3 || rank == 4) && cache.v.rank == rank, "kv_cache: HND means [pages, ",
              "kv_heads, slots, head_dim] or [kv_heads, tokens, head_dim], but k is ", cache.k,
              " and v is ", cache.v);
      cache.k = cache.k.transpose(rank - 3, rank - 2);
      cache.v = cache.v.transpose(rank - 3, rank - 2);
    }
    cache.k_scale = locate_scale(k_scale_, cache.k);
    cache.v_scale = locate_scale(v_scale_, cache.k);
    return cache;
  }

  HeldArray k_;
  HeldArray v_;
  HeldScale k_scale_;
  HeldScale v_scale_;
  bool head_major_;
  CacheSpec spec_;
};

void append(const BorrowedCache& cache, nb::handle k, nb::handle v, nb::handle slots,
            std::uintptr_t stream) {
  const auto keys = BorrowedTensor::for_call(k, "attention.append: k", Access::read);
  const auto values = BorrowedTensor::for_call(v, "attention.append: v", Access::read);
  const auto places = BorrowedTensor::for_call(slots, "attention.append: slots", Access::read);
  const KvCache pages = cache.view();
  const WithoutGil unlocked;
  attention::append(pages, keys, values, places, stream_at(stream));
}

void merge(const std::vector<std::pair<nb::object, nb::object>>& states, nb::handle out,
           nb::handle lse, const nb::callable& choose_stream) {
  std::vector<BorrowedTensor> arrays;
  std::vector<attention::State> parts(states.size());
  for (std::size_t i = 0; i < states.size(); ++i) {
    parts[i].out =
        arrays.emplace_back(states[i].first, "attention.merge: a state's out", Access::read);
    parts[i].lse =
        arrays.emplace_back(states[i].second, "attention.merge: a state's lse", Access::read);
  }
  const auto output = BorrowedTensor::for_call(out, "attention.merge: out", Access::write);
  const BorrowedTensor sums = borrow_optional(lse, "attention.merge: lse", Access::write);
  const auto stream =
      nb::cast<std::uintptr_t>(call(choose_stream, nb::cast(cuda_index_of(output.device))));
  const WithoutGil unlocked;
  attention::merge(parts, {output, sums}, stream_at(stream));
}

/// Calls run without the GIL, so a lock keeps one thread's `plan` out of another's `run`.
class LockedAttention {
 public:
  LockedAttention(const CacheSpec& spec, const Options& options) : attention_(spec, options) {}

  Plan plan(nb::handle query_offsets, nb::handle kv_lengths, nb::handle page_offsets,
            nb::handle page_ids, int shared_pages, std::uintptr_t stream) {
    const auto queries = copy_indices(query_offsets, "attention.plan: query_offsets");
    const auto lengths = copy_indices(kv_lengths, "attention.plan: kv_lengths");
    const auto pages = copy_indices(page_offsets, "attention.plan: page_offsets");
    const auto ids = copy_indices(page_ids, "attention.plan: page_ids");
    const WithoutGil unlocked;
    const std::lock_guard lock(mutex_);
    return attention_.plan({queries, lengths, pages, ids, shared_pages}, stream_at(stream));
  }

  Plan plan_ragged(nb::handle query_offsets, nb::handle kv_offsets, nb::handle kv_lengths,
                   std::uintptr_t stream) {
    const auto queries = copy_indices(query_offsets, "attention.plan: query_offsets");
    const auto keys = copy_indices(kv_offsets, "attention.plan: kv_offsets");
    const auto lengths = copy_indices(kv_lengths, "attention.plan: kv_lengths");
    const WithoutGil unlocked;
    const std::lock_guard lock(mutex_);
    return attention_.plan_ragged({queries, keys, lengths}, stream_at(stream));
  }

  void plan_on_device(nb::handle query_offsets, nb::handle kv_lengths, nb::handle page_ids,
                      nb::handle page_offsets, nb::handle table_rows, nb::handle kv_offsets,
                      nb::handle common_pages, std::optional<std::int64_t> num_pages,
                      std::optional<int> query_tokens, int mask_columns, std::uintptr_t stream) {
    const auto borrow = [](nb::handle array, const char* name) {
      return borrow_optional(array, name, Access::read);
    };
    const auto queries = borrow(query_offsets, "attention.plan_on_device: query_offsets");
    const auto lengths = borrow(kv_lengths, "attention.plan_on_device: kv_lengths");
    const auto ids = borrow(page_ids, "attention.plan_on_device: page_ids");
    const auto pages = borrow(page_offsets, "attention.plan_on_device: page_offsets");
    const auto rows = borrow(table_rows, "attention.plan_on_device: table_rows");
    const auto keys = borrow(kv_offsets, "attention.plan_on_device: kv_offsets");
    const auto common = borrow(common_pages, "attention.plan_on_device: common_pages");
    const WithoutGil unlocked;
    const std::lock_guard lock(mutex_);
    attention_.plan_on_device({.query_offsets = queries,
                               .kv_lengths = lengths,
                               .page_ids = ids,
                               .page_offsets = pages,
                               .table_rows = rows,
                               .kv_offsets = keys,
                               .common_pages = common,
                               .num_pages = num_pages,
                               .query_tokens = query_tokens,
                               .mask_columns = mask_columns},
                              stream_at(stream));
  }

  void check() {
    const WithoutGil unlocked;
    const std::lock_guard lock(mutex_);
    attention_.check();
  }

  void run(nb::handle q, const BorrowedCache& cache, nb::handle out, nb::handle lse,
           nb::handle sinks, nb::handle mask, std::optional<float> softmax_scale,
           bool allow_padding, std::uintptr_t stream) {
    const auto queries = BorrowedTensor::for_call(q, "attention.run: q", Access::read);
    const auto output = BorrowedTensor::for_call(out, "attention.run: out", Access::write);
    const BorrowedTensor sums = borrow_optional(lse, "attention.run: lse", Access::write);
    const BorrowedTensor sink_scores = borrow_optional(sinks, "attention.run: sinks", Access::read);
    const BorrowedTensor table = borrow_optional(mask, "attention.run: mask", Access::read);
    const KvCache pages = cache.view();
    const WithoutGil unlocked;
    const std::lock_guard lock(mutex_);
    attention_.run(queries, pages, output,
                   {.softmax_scale = softmax_scale,
                    .lse = sums,
                    .allow_padding = allow_padding,
                    .sinks = sink_scores,
                    .mask = table},
                   stream_at(stream));
  }

  std::string kernels() const { return attention_.kernels(); }
  std::size_t workspace_bytes() const { return attention_.workspace_bytes(); }

 private:
  std::mutex mutex_;
  attention::Attention attention_;
};

void make_spec(CacheSpec* spec, std::optional<int> cuda_index, const std::string& dtype,
               int page_size, int num_kv_heads, int head_dim) {
  new (spec) CacheSpec{.device = cuda_index ? Device::cuda(*cuda_index) : Device::cpu(),
                       .dtype = parse_dtype(dtype),
                       .page_size = page_size,
                       .num_kv_heads = num_kv_heads,
                       .head_dim = head_dim};
}

void make_attention(LockedAttention* self, const CacheSpec& spec, int num_heads, bool causal,
                    int window, float soft_cap, std::vector<float> alibi_slopes, int custom_mask,
                    bool allow_splits, bool fast, bool reference, int max_requests,
                    int max_query_tokens, int max_page_ids, int max_cascade_tokens,
                    bool batch_invariant) {
  new (self) LockedAttention(
      spec, {.num_heads = num_heads,
             .causal = causal,
             .window = window,
             .soft_cap = soft_cap,
             .alibi_slopes = std::move(alibi_slopes),
             .custom_mask = static_cast<attention::CustomMask>(custom_mask),
             .allow_splits = allow_splits,
             .math = fast ? attention::Math::fast : attention::Math::exact,
             .kernels = reference ? attention::Kernels::reference : attention::Kernels::automatic,
             .limits = {max_requests, max_query_tokens, max_page_ids, max_cascade_tokens},
             .batch_invariant = batch_invariant});
}

}  // namespace

void bind_attention(nb::module_ module) {
  const attention::Limits limits;
  module.attr("MAX_REQUESTS") = limits.max_requests;
  module.attr("MAX_QUERY_TOKENS") = limits.max_query_tokens;
  module.attr("MAX_PAGE_IDS") = limits.max_page_ids;
  module.attr("MAX_MERGED_STATES") = attention::max_merged_states;

  nb::class_<CacheSpec>(module, "CacheSpec")
      .def("__init__", &make_spec, "cuda_index"_a.none(), "dtype"_a, "page_size"_a,
           "num_kv_heads"_a, "head_dim"_a)
      .def_prop_ro("cuda_index", [](const CacheSpec& spec) { return cuda_index_of(spec.device); })
      .def("__str__", [](const CacheSpec& spec) { return concat(spec); });

  nb::class_<BorrowedCache>(module, "KvCache")
      .def(nb::init<nb::handle, nb::handle, bool, nb::handle, nb::handle,
                    const std::optional<std::string>&>(),
           "k"_a.none(), "v"_a.none(), "head_major"_a, "k_scale"_a.none(), "v_scale"_a.none(),
           "dtype"_a.none())
      .def_prop_ro("spec", &BorrowedCache::spec, nb::rv_policy::copy);

  module.def("merge", &merge, "states"_a, "out"_a, "lse"_a.none(), "choose_stream"_a);
  module.def("append", &append, "cache"_a, "k"_a.none(), "v"_a.none(), "slots"_a.none(),
             "stream"_a);

  nb::class_<Plan>(module, "Plan", "What `Attention.plan` decided, over all KV heads.")
      .def_ro("kernels", &Plan::kernels)
      .def_ro("requests", &Plan::requests)
      .def_ro("query_tokens", &Plan::query_tokens)
      .def_ro("narrow_tiles", &Plan::narrow_tiles, "Tiles of few rows: bound by memory.")
      .def_ro("wide_tiles", &Plan::wide_tiles, "Tiles of many rows: bound by arithmetic.")
      .def_ro("splits", &Plan::splits, "Partial results that are merged.")
      .def_ro("workers", &Plan::workers, "Threads or thread blocks that have work.")
      .def("__repr__", [](const Plan& plan) { return concat("Plan(", plan, ")"); });

  nb::class_<LockedAttention>(module, "Attention")
      .def("__init__", &make_attention, "spec"_a, "num_heads"_a, "causal"_a, "window"_a,
           "soft_cap"_a, "alibi_slopes"_a, "custom_mask"_a, "allow_splits"_a, "fast"_a,
           "reference"_a, "max_requests"_a, "max_query_tokens"_a, "max_page_ids"_a,
           "max_cascade_tokens"_a, "batch_invariant"_a)
      .def("plan", &LockedAttention::plan, "query_offsets"_a.none(), "kv_lengths"_a.none(),
           "page_offsets"_a.none(), "page_ids"_a.none(), "shared_pages"_a, "stream"_a)
      .def("plan_ragged", &LockedAttention::plan_ragged, "query_offsets"_a.none(),
           "kv_offsets"_a.none(), "kv_lengths"_a.none(), "stream"_a)
      .def("plan_on_device", &LockedAttention::plan_on_device, "query_offsets"_a.none(),
           "kv_lengths"_a.none(), "page_ids"_a.none(), "page_offsets"_a.none(),
           "table_rows"_a.none(), "kv_offsets"_a.none(), "common_pages"_a.none(),
           "num_pages"_a.none(), "query_tokens"_a.none(), "mask_columns"_a, "stream"_a)
      .def("check", &LockedAttention::check)
      .def("run", &LockedAttention::run, "q"_a.none(), "cache"_a, "out"_a, "lse"_a.none(),
           "sinks"_a.none(), "mask"_a.none(), "softmax_scale"_a.none(), "allow_padding"_a,
           "stream"_a)
      .def_prop_ro("kernels", &LockedAttention::kernels)
      .def_prop_ro("workspace_bytes", &LockedAttention::workspace_bytes);
}

}  // namespace octavo::python
