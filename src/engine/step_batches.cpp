#include "engine/step_batches.h"

#include <algorithm>

namespace octavo::engine {

void StepBatches::describe(const Step& step) {
  const std::size_t requests = step.chunks.size() - step.redraws;
  query_offsets_.resize(requests + 1);
  page_offsets_.resize(requests + 1);
  kv_lengths_.resize(requests);
  tables_.resize(requests);
  std::size_t i = 0;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.tokens() == 0) continue;
    query_offsets_[i + 1] = query_offsets_[i] + chunk.tokens();
    page_offsets_[i + 1] = page_offsets_[i] + page_size_.quotient(chunk.end - 1) + 1;
    kv_lengths_[i] = chunk.end;
    tables_[i++] = chunk.request->cache.tables.data();
  }
  for (std::size_t group = 0; group < batches_.size(); ++group) {
    batches_[group] = {query_offsets_, kv_lengths_, page_offsets_, list_pages(group)};
  }
}

std::span<const std::int32_t> StepBatches::list_pages(std::size_t group) {
  std::vector<std::int32_t>& ids = page_ids_[group];
  if (std::ssize(ids) < page_offsets_.back()) ids.resize(page_offsets_.back());
  for (std::size_t i = 0; i < tables_.size(); ++i) {
    const PageTable& table = tables_[i][group];
    // Attention reads no key behind a window, but wants a valid id for every page. The request's
    // own first page stands in, so no step ever names a page that was given back.
    const auto held = table.pages.begin() + table.first;
    const auto place = std::fill_n(ids.begin() + page_offsets_[i], table.first, *held);
    std::copy(held, table.pages.begin() + (page_offsets_[i + 1] - page_offsets_[i]), place);
  }
  return std::span(ids).first(page_offsets_.back());
}

}  // namespace octavo::engine
