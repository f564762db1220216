#include "measure/attention_inputs.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "core/codec.h"
#include "core/integer.h"
#include "core/random.h"

namespace octavo::measure {
namespace {

/// Refuses a workload that is malformed or too large, before anything is allocated for it.
void check_size(const AttentionWorkload& workload, const device::Driver& host) {
  require(std::min({workload.heads, workload.kv_heads, workload.head_dim, workload.page_size}) > 0,
          "bench: heads, the head size and the page size must be positive");
  require(!workload.groups.empty(), "bench: a workload needs at least one request");
  double tokens = 0;  // doubles cannot overflow
  double pages = 0;
  for (const auto& [count, query_tokens, kv_tokens] : workload.groups) {
    require(count > 0 && query_tokens > 0 && query_tokens <= kv_tokens, "bench: the requests [",
            count, ", ", query_tokens, ", ", kv_tokens,
            "] need a positive count and 1 <= query_tokens <= kv_tokens");
    tokens += static_cast<double>(count) * query_tokens;
    pages += count * std::ceil(static_cast<double>(kv_tokens) / workload.page_size);
  }
  const double pool = 2 * pages * workload.page_size * workload.kv_heads * workload.head_dim *
                      size_of(workload.cache_dtype);
  const double rows = 3 * tokens * workload.heads * workload.head_dim * size_of(DType::bf16);
  const auto available = static_cast<double>(host.memory().free);
  require<OutOfMemory>(pool + rows <= available, "bench: the workload needs ",
                       std::ceil((pool + rows) / 0x1p20), " MiB of host memory, but ",
                       std::floor(available / 0x1p20), " MiB are free; use a smaller one");
  require(std::max(tokens, pages) <= std::numeric_limits<int>::max(),
          "bench: the workload has more than 2^31 - 1 query tokens or pages");
}

PageTable shuffle_pages(const AttentionWorkload& workload) {
  PageTable table;
  for (const RequestGroup& group : workload.groups) {
    const int pages = (group.kv_tokens - 1) / workload.page_size + 1;
    for (int i = 0; i < group.count; ++i) {
      table.query_offsets.push_back(table.query_offsets.back() + group.query_tokens);
      table.kv_lengths.push_back(group.kv_tokens);
      table.page_offsets.push_back(table.page_offsets.back() + pages);
    }
  }
  std::vector<std::int32_t>& ids = table.page_ids;
  ids.resize(table.page_offsets.back());
  std::iota(ids.begin(), ids.end(), 0);
  for (std::size_t i = ids.size() - 1; i > 0; --i) {
    std::swap(ids[i], ids[random_bits(0, i) % (i + 1)]);
  }
  return table;
}

/// Draws each element from 65,536 rounded normal values: gigabytes take a second, not a minute.
template <class T>
void fill_normal(T* data, std::int64_t count, std::uint64_t seed) {
  std::vector<T> values(1 << 16);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const float radius = std::sqrt(-2 * std::log(random_uniform(seed, 2 * i)));
    const float angle = 2 * std::numbers::pi_v<float> * random_uniform(seed, 2 * i + 1);
    values[i] = narrow_to<T>(radius * std::cos(angle));
  }
  const T* const choices = values.data();
  const std::int64_t quads = ceil_div(count, 4);
#pragma omp parallel for firstprivate(data, count, seed, choices)
  for (std::int64_t quad = 0; quad < quads; ++quad) {
    std::uint64_t bits = random_bits(~seed, quad);
    for (std::int64_t i = 4 * quad; i < std::min(4 * quad + 4, count); ++i, bits >>= 16) {
      data[i] = choices[bits & 0xffff];
    }
  }
}

void fill_normal(const TensorView& dense, std::uint64_t seed) {
  visit_float(dense.dtype, [&]<class T>(T) { fill_normal(dense.as<T>(), dense.elements(), seed); });
}

}  // namespace

attention::Limits PageTable::limits() const {
  const attention::Limits usual;
  return {.max_requests = std::max(usual.max_requests, static_cast<int>(kv_lengths.size())),
          .max_query_tokens = std::max(usual.max_query_tokens, query_offsets.back()),
          .max_page_ids = std::max(usual.max_page_ids, page_offsets.back())};
}

AttentionInputs::AttentionInputs(const AttentionWorkload& workload) {
  const auto host = device::open(Device::cpu());
  check_size(workload, *host);
  table = shuffle_pages(workload);
  q = {*host, DType::bf16, {table.query_offsets.back(), workload.heads, workload.head_dim}};
  pool = {*host,
          workload.cache_dtype,
          {2, table.page_offsets.back(), workload.page_size, workload.kv_heads, workload.head_dim}};
  fill_normal(q, 1);
  fill_normal(pool, 2);
}

}  // namespace octavo::measure
