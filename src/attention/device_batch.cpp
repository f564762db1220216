#include "attention/device_batch.h"

#include <algorithm>

#include "core/check.h"

namespace octavo::attention {
namespace {

constexpr const char* operation = "attention.plan_on_device: ";

const std::int32_t* array_of(const char* name, const TensorView& array, int rank, Device device) {
  require(static_cast<bool>(array), operation, name, " are missing");
  require(array.rank == rank && array.dtype == DType::i32 && array.device == device, operation,
          name, " must be int32 of rank ", rank, " on ", device, ", but they are ", array);
  if (array.elements() == 0) return array.as<std::int32_t>();
  require(array.data != nullptr, operation, name, " have no data");
  require(array.shape[rank - 1] == 1 || array.strides[rank - 1] == 1, operation,
          "the last axis of ", name, " must be contiguous, but its stride is ",
          array.strides[rank - 1]);
  return array.as<std::int32_t>();
}

/// Of an array that has an entry for each request, and `more`.
const std::int32_t* per_request(const char* name, const TensorView& array, int more,
                                const BatchView& view, Device device) {
  const std::int32_t* data = array_of(name, array, 1, device);
  require(array.shape[0] == view.requests + more, operation, view.requests, " requests need ",
          view.requests + more, " ", name, ", but there are ", array.shape[0]);
  return data;
}

void locate_rows(const DeviceBatch& batch, const CacheSpec& spec, BatchView& view) {
  require(!batch.page_ids && !batch.page_offsets && !batch.table_rows, operation,
          "K and V are ragged, ", spec, "; give kv_offsets, and no pages");
  view.form = BatchView::Form::ragged;
  view.offsets = per_request("kv_offsets", batch.kv_offsets, 1, view, spec.device);
  view.extent = view.num_pages;
}

void locate_pages(const DeviceBatch& batch, const CacheSpec& spec, BatchView& view) {
  require(!batch.kv_offsets, operation, "the cache is paged, ", spec, "; give no kv_offsets");
  view.page_size = Divisor(spec.page_size);
  view.page_ids = array_of("page_ids", batch.page_ids, batch.page_offsets ? 1 : 2, spec.device);
  view.extent = batch.page_ids.shape[0];
  if (batch.page_offsets) {
    require(!batch.table_rows, operation, "table_rows need a table, and no page_offsets");
    view.form = BatchView::Form::list;
    view.offsets = per_request("page_offsets", batch.page_offsets, 1, view, spec.device);
    return;
  }
  view.form = BatchView::Form::table;
  view.row_stride = batch.page_ids.strides[0];
  view.columns = batch.page_ids.shape[1];
  if (batch.table_rows) {
    view.table_rows = per_request("table_rows", batch.table_rows, 0, view, spec.device);
  }
}

void set_bounds(const DeviceBatch& batch, const CacheSpec& spec, const Options& options,
                BatchView& view) {
  require(batch.num_pages || spec.num_pages > 0, operation, "num_pages must give the ",
          spec.is_ragged() ? "rows" : "pages", " of K and V, since the spec leaves them open");
  view.num_pages = batch.num_pages.value_or(spec.num_pages);
  require(view.num_pages >= 0, operation, "num_pages is ", view.num_pages);
  const int most_tokens = options.limits.max_query_tokens;
  require(batch.query_tokens.value_or(0) >= 0, operation, "query_tokens is ",
          batch.query_tokens.value_or(0));
  view.query_tokens = std::min(batch.query_tokens.value_or(most_tokens), most_tokens);
  require(batch.mask_columns >= 0, operation, "mask_columns is ", batch.mask_columns);
  if (options.custom_mask == CustomMask::tree) view.tree_columns = batch.mask_columns;
  if (options.custom_mask == CustomMask::full) view.key_columns = batch.mask_columns;
}

std::string cause_of(const Fault& fault, const CacheSpec& spec) {
  using Kind = Fault::Kind;
  const auto [kind, request, value, bound] = fault;
  switch (kind) {
    case Kind::none: break;
    case Kind::first_offset: return concat("starts at query offset ", value, ", not at 0");
    case Kind::falling_offset:
      return concat("has query_offsets that fall from ", bound, " to ", value);
    case Kind::query_tokens:
      return concat("ends at query token ", value, ", but query_tokens and max_query_tokens allow ",
                    bound);
    case Kind::table_row:
      return concat("names row ", value, ", but the table has ", bound, " rows");
    case Kind::page_offsets:
      return concat("has page_offsets from ", value, " to ", bound,
                    ", which fall or leave page_ids");
    case Kind::kv_offsets:
      return concat("has kv_offsets from ", value, " to ", bound, ", which fall or leave K and V");
    case Kind::kv_length: return concat("has a kv length of ", value, ", outside 0 to 2^30");
    case Kind::page_room:
      return concat("has ", value, " keys, but its ", bound, " pages hold only ",
                    bound * spec.page_size);
    case Kind::row_room:
      return concat("has ", value, " keys, but kv_offsets give it ", bound, " rows");
    case Kind::mask_columns:
      return concat("needs ", value, " columns of the mask, but mask_columns is ", bound);
    case Kind::page_id:
      return concat("names page ", value, ", but the cache has ", bound, " pages");
    case Kind::common_pages:
      return concat("has ", value, " common_pages, but only ", bound,
                    " are those of the request before it");
  }
  return "is sound";
}

}  // namespace

BatchView view_of(const DeviceBatch& batch, const CacheSpec& spec, const Options& options) {
  BatchView view{.query_offsets = array_of("query_offsets", batch.query_offsets, 1, spec.device),
                 .mask = {options.causal, options.window}};
  const std::int64_t requests = batch.query_offsets.shape[0] - 1;
  require(requests >= 0, operation, "query_offsets are empty, but must start with 0");
  require(requests <= options.limits.max_requests, operation, "the batch has ", requests,
          " requests, but max_requests is ", options.limits.max_requests, "; raise that limit");
  view.requests = static_cast<int>(requests);
  if (batch.kv_lengths || !spec.is_ragged()) {
    view.kv_lengths = per_request("kv_lengths", batch.kv_lengths, 0, view, spec.device);
  }
  if (batch.common_pages) {
    require(options.limits.max_cascade_tokens > 0, operation,
            "common_pages need a cascade, but max_cascade_tokens is 0");
    view.common_pages = per_request("common_pages", batch.common_pages, 0, view, spec.device);
  }
  set_bounds(batch, spec, options, view);
  (spec.is_ragged() ? locate_rows : locate_pages)(batch, spec, view);
  return view;
}

std::string describe(const Fault& fault, const CacheSpec& spec) {
  return concat(operation, "request ", fault.request, " ", cause_of(fault, spec));
}

GatheredBatch::GatheredBatch(const BatchView& view) {
  for (int request = 0; request < view.requests && !fault; ++request) fault = view.check(request);
  for (int request = 0; request < view.requests && !fault; ++request) {
    const bool is_padding = view.tokens_of(request) == 0;
    query_offsets.push_back(view.query_offsets[request + 1]);
    kv_lengths.push_back(is_padding ? 0 : view.keys_of(request));
    if (!is_padding) {
      const std::int32_t* ids = view.pages_of(request);
      const bool ragged = view.form == BatchView::Form::ragged;
      const auto used = ragged ? BatchView::Columns{0, 1} : view.columns_in_use(request);
      page_ids.resize(page_ids.size() + used.begin);
      page_ids.insert(page_ids.end(), ids + used.begin, ids + used.end);
    }
    page_offsets.push_back(static_cast<std::int32_t>(page_ids.size()));
  }
}

}  // namespace octavo::attention
