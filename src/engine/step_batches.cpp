#include "engine/step_batches.h"

#include "core/integer.h"

namespace octavo::engine {

void StepBatches::describe(const Step& step) {
  query_offsets_.assign(1, 0);
  page_offsets_.assign(1, 0);
  kv_lengths_.clear();
  for (std::vector<std::int32_t>& ids : page_ids_) ids.clear();
  for (const Chunk& chunk : step.chunks) {
    if (chunk.tokens() == 0) continue;
    const int pages = ceil_div(chunk.end, page_size_);
    for (std::size_t group = 0; group < page_ids_.size(); ++group) {
      const PageTable& table = chunk.request->cache.tables[group];
      std::vector<std::int32_t>& ids = page_ids_[group];
      // Attention reads no key behind a window, but wants a valid id for every page. The request's
      // own first page stands in, so no step ever names a page that was given back.
      if (table.first > 0) ids.insert(ids.end(), table.first, table.pages[table.first]);
      ids.insert(ids.end(), table.pages.begin() + table.first, table.pages.begin() + pages);
    }
    page_offsets_.push_back(page_offsets_.back() + pages);
    query_offsets_.push_back(query_offsets_.back() + chunk.tokens());
    kv_lengths_.push_back(chunk.end);
  }
  for (std::size_t group = 0; group < batches_.size(); ++group) {
    batches_[group] = {query_offsets_, kv_lengths_, page_offsets_, page_ids_[group]};
  }
}

}  // namespace octavo::engine
