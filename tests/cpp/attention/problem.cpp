#include "attention/problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/codec.h"
#include "core/integer.h"
#include "core/random.h"

namespace octavo::attention::test {
namespace {

constexpr int spare_pages = 3;

int count_pages(const Case& c) {
  int pages = spare_pages;
  for (const Request& request : c.requests) pages += ceil_div(request.keys, c.page_size);
  return std::max(pages, c.min_pages);
}

PageTable shuffle_pages(const Case& c, int num_pages) {
  PageTable table;
  table.page_ids.resize(num_pages);
  std::iota(table.page_ids.begin(), table.page_ids.end(), 0);
  for (int i = num_pages - 1; i > 0 && c.layout != Layout::ragged; --i) {
    std::swap(table.page_ids[i], table.page_ids[random_bits(c.tokens(), i) % (i + 1)]);
  }
  for (const Request& request : c.requests) {
    table.query_offsets.push_back(table.query_offsets.back() + request.queries);
    table.kv_lengths.push_back(request.keys);
    table.page_offsets.push_back(table.page_offsets.back() + ceil_div(request.keys, c.page_size));
  }
  for (std::size_t i = 1; i < c.requests.size(); ++i) {
    std::copy_n(table.page_ids.begin(), c.shared_pages,
                table.page_ids.begin() + table.page_offsets[i]);
  }
  table.shared_pages = c.cascade ? c.shared_pages : 0;
  return table;
}

int mask_columns(const Case& c) {
  int columns = 0;
  for (const Request& request : c.requests) {
    if (c.custom_mask == CustomMask::tree) columns = std::max(columns, request.queries);
    if (c.custom_mask == CustomMask::full) columns = std::max(columns, request.keys);
  }
  return columns;
}

bool is_interleaved(Layout layout) {
  return layout == Layout::interleaved || layout == Layout::ragged;
}

/// No query of `request` may see a key before this one.
int first_visible_key(const Case& c, const Request& request) {
  if (request.queries == 0) return request.keys;
  return c.window > 0 ? std::max(0, request.keys - request.queries - c.window + 1) : 0;
}

int rows_of(const Case& c) { return c.tokens() + c.padding_rows; }

/// `tensor` as [rows, heads, ...].
TensorView token_major(const TensorView& tensor, const Case& c) {
  return c.strided ? tensor.transpose(0, 1) : tensor;
}

}  // namespace

Fill normal(std::uint64_t seed) {
  return [seed](const Element& e) {
    const std::uint64_t row = (std::uint64_t{1} << 32) * e.token + e.request * 1024 + e.head;
    return random_bell(random_bits(seed, row), e.channel);
  };
}

Fill constant(float value) {
  return [value](const Element&) { return value; };
}

bool most_keys(int request, int token, int column) {
  return random_bits(random_bits(request, token), column) % 3 != 0;
}

int Case::tokens() const {
  int total = 0;
  for (const Request& request : requests) total += request.queries;
  return total;
}

Options Case::options() const {
  std::vector<float> slopes(alibi ? heads : 0);
  for (int head = 0; head < std::ssize(slopes); ++head)
    slopes[head] = std::exp2(-8.0F * (head + 1) / heads);
  return {.num_heads = heads,
          .causal = causal,
          .window = window,
          .soft_cap = soft_cap,
          .alibi_slopes = slopes,
          .custom_mask = custom_mask,
          .allow_splits = allow_splits,
          .math = math,
          .limits = {.max_cascade_tokens = cascade ? std::max(tokens(), 1) : 0},
          .batch_invariant = batch_invariant};
}

PageTable PageTable::subset(int first, int count) const {
  const auto part = [first](const std::vector<std::int32_t>& all, int size) {
    return std::vector<std::int32_t>(all.begin() + first, all.begin() + first + size);
  };
  PageTable table{part(query_offsets, count + 1), part(kv_lengths, count),
                  part(page_offsets, count + 1), page_ids, shared_pages};
  for (std::int32_t& offset : table.query_offsets) offset -= query_offsets[first];
  return table;
}

Mirror::Mirror(const device::Driver& driver, DType dtype, std::initializer_list<std::int64_t> shape)
    : host(*device::open(Device::cpu()), dtype, shape),
      resident(driver.device().is_cuda() ? device::Tensor(driver, dtype, shape) : host),
      driver_(&driver) {
  std::memset(host.data, 0xff, host.bytes());
  upload();
}

void Mirror::upload() const {
  if (resident.data == host.data || host.bytes() == 0) return;
  driver_->copy(resident.data, host.data, host.bytes(), {});
  driver_->synchronize({});
}

void Mirror::download() const {
  if (resident.data == host.data || host.bytes() == 0) return;
  driver_->copy(host.data, resident.data, host.bytes(), {});
  driver_->synchronize({});
}

KvCache cache_in(const TensorView& pool, Layout layout) {
  if (is_interleaved(layout)) return {.k = pool.select(2, 0), .v = pool.select(2, 1)};
  if (layout == Layout::paired) return {.k = pool.select(3, 0), .v = pool.select(3, 1)};
  const TensorView nhd = layout == Layout::hnd ? pool.transpose(2, 3) : pool;
  return {.k = nhd.select(0, 0), .v = nhd.select(0, 1)};
}

Mirror make_pool(const device::Driver& driver, const CacheSpec& spec, Layout layout) {
  const auto [device, dtype, pages, slots, heads, dim] = spec;
  if (is_interleaved(layout)) return {driver, dtype, {pages, slots, 2, heads, dim}};
  if (layout == Layout::paired) return {driver, dtype, {pages, slots, heads, 2, dim}};
  if (layout == Layout::hnd) return {driver, dtype, {2, pages, heads, slots, dim}};
  return {driver, dtype, {2, pages, slots, heads, dim}};
}

void fill_row(const TensorView& row, const Fill& fill, Element element) {
  visit_float(row.dtype, [&]<class T>(T) {
    for (element.channel = 0; element.channel < row.shape[0]; ++element.channel) {
      row.as<T>()[element.channel] = narrow_to<T>(fill(element));
    }
  });
}

Problem::Problem(const device::Driver& driver, Case description)
    : driver_(&driver),
      case_(std::move(description)),
      num_pages_(count_pages(case_)),
      table_(shuffle_pages(case_, num_pages_)),
      pool_(make_pool(driver,
                      {driver.device(), case_.cache, num_pages_, case_.page_size, case_.kv_heads,
                       case_.head_dim},
                      case_.layout)),
      scales_(driver, DType::f32, {case_.kv_heads, 2}),
      queries_(
          driver, case_.query,
          {rows_of(case_), case_.heads + (case_.strided ? 2 * case_.kv_heads : 0), case_.head_dim}),
      out_(case_.strided
               ? Mirror(driver, case_.output(), {case_.heads, rows_of(case_), case_.head_dim})
               : Mirror(driver, case_.output(), {rows_of(case_), case_.heads, case_.head_dim})),
      lse_(case_.strided ? Mirror(driver, DType::f32, {case_.heads, rows_of(case_)})
                         : Mirror(driver, DType::f32, {rows_of(case_), case_.heads})),
      sinks_(driver, DType::f32, {case_.heads, 2}),
      mask_(case_.strided ? Mirror(driver, DType::boolean, {mask_columns(case_), rows_of(case_)})
                          : Mirror(driver, DType::boolean, {rows_of(case_), mask_columns(case_)})) {
  fill_sinks_and_mask();
  fill_cache();
  fill_queries();
}

KvCache Problem::cache() const {
  KvCache cache = cache_in(pool_.resident, case_.layout);
  if (case_.layout == Layout::ragged) {
    for (TensorView* half : {&cache.k, &cache.v}) {
      *half = half->select(0, 0);
      half->shape[0] *= num_pages_;
    }
  }
  cache.k_scale.value = case_.k_scale;
  cache.v_scale.value = case_.v_scale;
  if (case_.per_head_scales) {
    cache.k_scale.per_head = scales_.resident.select(1, 0);
    cache.v_scale.per_head = scales_.resident.select(1, 1);
  }
  return cache;
}

TensorView Problem::q() const { return queries_.resident.slice(1, 0, case_.heads); }

TensorView Problem::out() const { return token_major(out_.resident, case_); }

RunOptions Problem::run_options() const {
  return {.softmax_scale = case_.softmax_scale,
          .lse = token_major(lse_.resident, case_),
          .allow_padding = case_.padding_rows > 0,
          .sinks = case_.sinks.empty() ? TensorView{} : sinks_.resident.select(1, 0),
          .mask = case_.custom_mask == CustomMask::none ? TensorView{}
                                                        : token_major(mask_.resident, case_)};
}

Plan Problem::plan(Attention& attention) const {
  if (case_.layout != Layout::ragged) return attention.plan(table_.batch());
  std::vector<std::int32_t> kv_offsets = table_.page_offsets;
  for (std::int32_t& offset : kv_offsets) offset *= case_.page_size;
  RaggedBatch batch{table_.query_offsets, kv_offsets};
  if (case_.page_size > 1) batch.kv_lengths = table_.kv_lengths;
  return attention.plan_ragged(batch);
}

void Problem::run(Attention& attention, Stream stream) const {
  attention.run(q(), cache(), out(), run_options(), stream);
}

Result Problem::take_result(Stream stream) const {
  driver_->synchronize(stream);
  out_.download();
  lse_.download();
  const TensorView out = token_major(out_.host, case_);
  const TensorView lse = token_major(lse_.host, case_);
  Result result{std::vector<float>(out.elements()), std::vector<float>(lse.elements())};
  for (std::int64_t row = 0; row < lse.elements(); ++row) {
    const std::int64_t token = row / case_.heads;
    const std::int64_t head = row % case_.heads;
    convert(out.select(0, token).select(0, head).data, out.dtype, &result.out[row * case_.head_dim],
            DType::f32, case_.head_dim);
    result.lse[row] = lse.as<float>()[token * lse.strides[0] + head * lse.strides[1]];
  }
  for (const Mirror* written : {&out_, &lse_}) {
    std::memset(written->host.data, 0xff, written->host.bytes());
    written->upload();
  }
  return result;
}

void Problem::store_value(int request, int key, const void* bytes) const {
  const TensorView slot = slot_of(cache_in(pool_.host, case_.layout).v, request, key);
  for (int head = 0; head < case_.kv_heads; ++head) {
    std::memcpy(slot.select(0, head).data, bytes, case_.head_dim * size_of(case_.cache));
  }
  pool_.upload();
}

TensorView Problem::slot_of(const TensorView& stored, int request, int key) const {
  const int page = table_.page_ids[table_.page_offsets[request] + key / case_.page_size];
  return stored.select(0, page).select(0, key % case_.page_size);
}

void Problem::fill_cache() const {
  const KvCache cache = cache_in(pool_.host, case_.layout);
  for (int request = 0; request < std::ssize(case_.requests); ++request) {
    const int shared = case_.shared_pages * case_.page_size;
    const int first = shared == 0    ? first_visible_key(case_, case_.requests[request])
                      : request == 0 ? 0
                                     : shared;
    const int keys = case_.requests[request].keys;
#pragma omp parallel for if (keys > 4096)
    for (int key = first; key < keys; ++key) {
      const TensorView k = slot_of(cache.k, request, key);
      const TensorView v = slot_of(cache.v, request, key);
      for (int head = 0; head < case_.kv_heads; ++head) {
        fill_row(k.select(0, head), case_.k, {request, key, head, 0});
        fill_row(v.select(0, head), case_.v, {request, key, head, 0});
      }
    }
  }
  for (int head = 0; head < case_.kv_heads; ++head) {
    scales_.host.as<float>()[2 * head] = 0.7F + 0.6F * static_cast<float>(head % 3);
    scales_.host.as<float>()[2 * head + 1] = 3.0F / static_cast<float>(2 + head);
  }
  pool_.upload();
  scales_.upload();
}

void Problem::fill_sinks_and_mask() const {
  for (int head = 0; head < case_.heads && !case_.sinks.empty(); ++head) {
    sinks_.host.as<float>()[2 * head] = case_.sinks[head % case_.sinks.size()];
  }
  const TensorView mask = token_major(mask_.host, case_);
  for (int request = 0; request < std::ssize(case_.requests); ++request) {
    for (int token = 0; token < case_.requests[request].queries; ++token) {
      const std::int64_t start = (table_.query_offsets[request] + token) * mask.strides[0];
      for (int column = 0; column < mask.shape[1]; ++column) {
        mask.as<bool>()[start + column * mask.strides[1]] = case_.shows(request, token, column);
      }
    }
  }
  sinks_.upload();
  mask_.upload();
}

void Problem::fill_queries() const {
  for (int request = 0; request < std::ssize(case_.requests); ++request) {
    for (int token = 0; token < case_.requests[request].queries; ++token) {
      const TensorView row = queries_.host.select(0, table_.query_offsets[request] + token);
      for (int head = 0; head < case_.heads; ++head) {
        fill_row(row.select(0, head), case_.q, {request, token, head, 0});
      }
    }
  }
  queries_.upload();
}

}  // namespace octavo::attention::test
