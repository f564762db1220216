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

Seats::Seats(const device::Driver& driver, Stream stream, const EngineConfig& config,
             const model::CacheGroups& groups, bool is_first_rank)
    : device_(driver.device()) {
  constexpr int summed_together = 8;
  const int count = config.max_running();
  const int columns = table_columns(config, groups);
  const auto num_groups = static_cast<int>(groups.paged.size());
  const int summed = round_up(count, summed_together);
  accepted_ = TensorView::dense(allocate<float>(driver, summed), DType::f32, device_, {summed});
  seats_ = {.seats = allocate<ops::Seat>(driver, count),
            .accepted = accepted_.as<float>(),
            .tables = allocate<std::int32_t>(driver, num_groups * count * columns),
            .count = count,
            .columns = columns,
            .groups = num_groups,
            .state_parts = groups.state_parts,
            .page_size = Divisor(groups.page_size),
            .history_size = config.history_size(),
            .ngram = {config.speculation.lookup_min, config.speculation.lookup_max}};
  if (is_first_rank && seats_.history_size > 0) {
    seats_.histories = allocate<std::int32_t>(driver, std::size_t{1} * count * seats_.history_size);
  }
  arrays_ = allocate_arrays(driver, config.token_budget());
  driver.fill(seats_.accepted, 0, summed * sizeof(float), stream);
  // Stale tokens stand in for missing drafts and for padding, and so must be in the vocabulary.
  driver.fill(seats_.seats, 0, count * sizeof(ops::Seat), stream);
  if (!config.speculation.drafter) return;
  pass_arrays_ = allocate_arrays(driver, config.token_budget());
  driver.fill(pass_arrays_.tokens, 0, config.token_budget() * sizeof(std::int32_t), stream);
}

ops::StepArrays Seats::allocate_arrays(const device::Driver& driver, int tokens) {
  const int count = seats_.count;
  const auto words = [&](std::size_t size) { return allocate<std::int32_t>(driver, size); };
  return {.tokens = words(tokens),
          .positions = words(tokens),
          .slots = allocate<std::int64_t>(driver, seats_.groups * tokens),
          .slot_stride = tokens,
          .query_offsets = words(count + 1),
          .kv_lengths = words(count),
          .table_rows = words(count),
          .common_pages = words(count),
          .counts = words(count),
          .drafts = words(count),
          .accepted = words(count),
          .blocks = words(2 * seats_.state_parts * count),
          .rows = words(tokens),
          .rules = allocate<ops::SampleRule>(driver, tokens),
          .samples = allocate<ops::Sample>(driver, tokens)};
}

ops::SeatedStep Seats::step(const ops::StepHeader* header, int tokens) const {
  ops::SeatedStep step{.header = header, .seats = seats_, .arrays = arrays_};
  step.arrays.padded_tokens = tokens;
  step.arrays.padded_requests = std::min(tokens, seats_.count);
  return step;
}

ops::StepArrays Seats::pass_arrays(int tokens, int requests) const {
  ops::StepArrays arrays = pass_arrays_;
  arrays.padded_tokens = tokens;
  arrays.padded_requests = requests;
  return arrays;
}

model::Inputs Seats::model_inputs(const ops::StepArrays& arrays) const {
  const int tokens = arrays.padded_tokens;
  const int requests = arrays.padded_requests;
  const auto view = [&](std::int32_t* data, std::initializer_list<std::int64_t> shape) {
    return TensorView::dense(data, DType::i32, device_, shape);
  };
  const TensorView slots =
      TensorView::dense(arrays.slots, DType::i64, device_, {seats_.groups, arrays.slot_stride});
  model::Inputs inputs{
      .tokens = view(arrays.tokens, {tokens}),
      .positions = view(arrays.positions, {tokens}),
      .slots = slots.slice(1, 0, tokens),
      .batch = {.query_offsets = view(arrays.query_offsets, {requests + 1}),
                .kv_lengths = view(arrays.kv_lengths, {requests}),
                .table_rows = view(arrays.table_rows, {requests}),
                .common_pages = view(arrays.common_pages, {requests}),
                .tables = view(seats_.tables, {seats_.groups, seats_.count, seats_.columns})}};
  if (seats_.state_parts == 0) return inputs;
  const TensorView blocks =
      view(arrays.blocks, {2, seats_.state_parts, seats_.count}).slice(2, 0, requests);
  inputs.states = {.first_rows = view(arrays.query_offsets, {requests}),
                   .counts = view(arrays.counts, {requests}),
                   .reads = blocks.select(0, 0),
                   .writes = blocks.select(0, 1),
                   .drafts = view(arrays.drafts, {requests}),
                   .accepted = view(arrays.accepted, {requests})};
  return inputs;
}

TensorView Seats::rows(const ops::StepArrays& arrays, int count) const {
  return TensorView::dense(arrays.rows, DType::i32, device_, {count});
}

}  // namespace octavo::engine
