#include "attention/resident_batch.h"

#include <algorithm>
#include <span>

namespace octavo::attention::test {
namespace {

Mirror mirror_of(const device::Driver& driver, const std::vector<std::int32_t>& values) {
  Mirror mirror(driver, DType::i32, {std::ssize(values)});
  std::ranges::copy(values, mirror.host.as<std::int32_t>());
  return mirror;
}

/// Every id starts as -1. A table has a spare column, which `batch` leaves out.
Mirror make_page_ids(const device::Driver& driver, const PageTable& table, Form form) {
  if (form == Form::list) return {driver, DType::i32, {table.page_offsets.back()}};
  const std::int64_t requests = std::ssize(table.kv_lengths);
  int columns = 0;
  for (int i = 0; i < requests; ++i) {
    columns = std::max(columns, table.page_offsets[i + 1] - table.page_offsets[i]);
  }
  return {driver, DType::i32, {form == Form::seats ? 2 * requests : requests, columns + 1}};
}

std::vector<std::int32_t> count_common_pages(const PageTable& table) {
  std::vector<std::int32_t> common(table.kv_lengths.size());
  const auto pages_of = [&](std::size_t request) {
    const int first = table.page_offsets[request];
    return std::span(table.page_ids).subspan(first, table.page_offsets[request + 1] - first);
  };
  for (std::size_t i = 1; i < common.size(); ++i) {
    const auto own = pages_of(i);
    common[i] = static_cast<int>(std::ranges::mismatch(own, pages_of(i - 1)).in1 - own.begin());
  }
  return common;
}

}  // namespace

ResidentBatch::ResidentBatch(const device::Driver& driver, const Case& c, const Problem& problem,
                             Form form)
    : query_offsets(mirror_of(driver, problem.table().query_offsets)),
      kv_lengths(mirror_of(driver, problem.table().kv_lengths)),
      offsets(mirror_of(driver, problem.table().page_offsets)),
      table_rows(driver, DType::i32, {std::ssize(c.requests)}),
      page_ids(make_page_ids(driver, problem.table(), form)),
      common_pages(mirror_of(driver, count_common_pages(problem.table()))),
      form_(form),
      is_ragged_(c.layout == Layout::ragged),
      has_lengths_(!is_ragged_ || c.page_size > 1),
      is_cascade_(c.cascade),
      num_pages_(problem.cache().k.shape[0]),
      mask_columns_(static_cast<int>(problem.run_options().mask.shape[1])) {
  const PageTable& table = problem.table();
  const auto requests = static_cast<int>(c.requests.size());
  for (int i = 0; i < requests; ++i) {
    table_rows.host.as<std::int32_t>()[i] = form == Form::seats ? 2 * (requests - 1 - i) : i;
    const auto [queries, keys] = c.requests[i];
    if (queries == 0) {
      kv_lengths.host.as<std::int32_t>()[i] = -7;
      continue;
    }
    const int first_key = c.window > 0 ? std::max(keys - queries - c.window + 1, 0) : 0;
    for (int column = first_key / c.page_size; column * c.page_size < keys; ++column) {
      page_id(i, column) = table.page_ids[table.page_offsets[i] + column];
    }
  }
  for (int i = 0; i <= requests && is_ragged_; ++i)
    offsets.host.as<std::int32_t>()[i] *= c.page_size;
  upload();
}

DeviceBatch ResidentBatch::batch() const {
  DeviceBatch batch{.query_offsets = query_offsets.resident,
                    .num_pages = num_pages_,
                    .mask_columns = mask_columns_};
  if (has_lengths_) batch.kv_lengths = kv_lengths.resident;
  if (is_cascade_) batch.common_pages = common_pages.resident;
  if (is_ragged_) {
    batch.kv_offsets = offsets.resident;
  } else if (form_ == Form::list) {
    batch.page_ids = page_ids.resident;
    batch.page_offsets = offsets.resident;
  } else {
    batch.page_ids = page_ids.resident.slice(1, 0, page_ids.resident.shape[1] - 1);
    if (form_ == Form::seats) batch.table_rows = table_rows.resident;
  }
  return batch;
}

void ResidentBatch::upload() const {
  for (const Mirror* array :
       {&query_offsets, &kv_lengths, &offsets, &table_rows, &page_ids, &common_pages}) {
    array->upload();
  }
}

std::int32_t& ResidentBatch::page_id(int request, int column) const {
  const std::int64_t first =
      form_ == Form::list ? offsets.host.as<std::int32_t>()[request]
                          : table_rows.host.as<std::int32_t>()[request] * page_ids.host.strides[0];
  return page_ids.host.as<std::int32_t>()[first + column];
}

}  // namespace octavo::attention::test
