#include "engine/seats.h"

#include <algorithm>
#include <limits>

#include "core/check.h"
#include "engine/capacity.h"
#include "engine/memory_budget.h"

namespace octavo::engine {
namespace {

/// The most pages that a request can name in one group.
int table_columns(const EngineConfig& config, const model::CacheGroups& groups) {
  constexpr std::int64_t most = std::numeric_limits<int>::max();
  std::int64_t longest = config.max_model_len;
  if (config.num_pages) {
    const auto frames = static_cast<int>(std::min(frames_of_override(config, groups), most));
    longest = std::min(longest, Capacity(config, groups, frames).max_tokens());
  }
  const std::int64_t columns = ceil_div(longest, config.page_size);
  const std::int64_t entries = columns * config.max_running() * std::ssize(groups.paged);
  require(entries <= most / 2, "engine: a step could name ", entries,
          " pages; raise block_size, or lower max_num_seqs or max_model_len");
  return static_cast<int>(columns);
}

}  // namespace

template <class T>
T* Seats::allocate(const device::Driver& driver, std::size_t count) {
  bytes_ += count * sizeof(T);
  return static_cast<T*>(memory_.emplace_back(driver.allocate(count * sizeof(T))).get());
}

Seats::Seats(const device::Driver& driver, const EngineConfig& config,
             const model::CacheGroups& groups)
    : device_(driver.device()) {
  const int count = config.max_running();
  const int tokens = config.token_budget();
  const int columns = table_columns(config, groups);
  const auto num_groups = static_cast<int>(groups.paged.size());
  const auto words = [&](std::size_t size) { return allocate<std::int32_t>(driver, size); };
  seats_ = {.seats = allocate<ops::Seat>(driver, count),
            .tables = words(num_groups * count * columns),
            .count = count,
            .columns = columns,
            .groups = num_groups,
            .state_parts = groups.state_parts,
            .page_size = Divisor(groups.page_size)};
  arrays_ = {.tokens = words(tokens),
             .positions = words(tokens),
             .slots = allocate<std::int64_t>(driver, num_groups * tokens),
             .slot_stride = tokens,
             .query_offsets = words(count + 1),
             .kv_lengths = words(count),
             .table_rows = words(count),
             .common_pages = words(count),
             .counts = words(count),
             .blocks = words(2 * groups.state_parts * count),
             .rows = words(tokens),
             .rules = allocate<ops::SampleRule>(driver, tokens)};
  samples_ = allocate<ops::Sample>(driver, tokens);
}

ops::SeatedStep Seats::step(const ops::StepHeader* header, int tokens) const {
  ops::SeatedStep step{.header = header, .seats = seats_, .arrays = arrays_, .samples = samples_};
  step.arrays.padded_tokens = tokens;
  step.arrays.padded_requests = std::min(tokens, seats_.count);
  return step;
}

model::Inputs Seats::model_inputs(int tokens) const {
  const int requests = std::min(tokens, seats_.count);
  const auto view = [&](std::int32_t* data, std::initializer_list<std::int64_t> shape) {
    return TensorView::dense(data, DType::i32, device_, shape);
  };
  const TensorView slots =
      TensorView::dense(arrays_.slots, DType::i64, device_, {seats_.groups, arrays_.slot_stride});
  model::Inputs inputs{
      .tokens = view(arrays_.tokens, {tokens}),
      .positions = view(arrays_.positions, {tokens}),
      .slots = slots.slice(1, 0, tokens),
      .batch = {.query_offsets = view(arrays_.query_offsets, {requests + 1}),
                .kv_lengths = view(arrays_.kv_lengths, {requests}),
                .table_rows = view(arrays_.table_rows, {requests}),
                .common_pages = view(arrays_.common_pages, {requests}),
                .tables = view(seats_.tables, {seats_.groups, seats_.count, seats_.columns})}};
  if (seats_.state_parts == 0) return inputs;
  const TensorView blocks =
      view(arrays_.blocks, {2, seats_.state_parts, seats_.count}).slice(2, 0, requests);
  inputs.states = {.first_rows = view(arrays_.query_offsets, {requests}),
                   .counts = view(arrays_.counts, {requests}),
                   .reads = blocks.select(0, 0),
                   .writes = blocks.select(0, 1)};
  return inputs;
}

TensorView Seats::rows(int count) const {
  return TensorView::dense(arrays_.rows, DType::i32, device_, {count});
}

}  // namespace octavo::engine
