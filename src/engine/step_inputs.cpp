#include "engine/step_inputs.h"

#include <algorithm>
#include <limits>
#include <new>
#include <utility>

#include "engine/neighbours.h"

namespace octavo::engine {
namespace {

/// Room for the pages of prefixes, beyond what any step's own tokens need.
constexpr std::size_t spare_words = 1 << 16;

std::size_t fixed_bytes(const EngineConfig& config, const model::CacheGroups& groups) {
  const std::size_t chunks = config.max_running();
  const std::size_t words =
      config.token_budget() + chunks * (1 + groups.paged.size() + 2 * groups.state_parts);
  return sizeof(ops::StepHeader) + chunks * sizeof(ops::SeatChunk) +
         (words + spare_words) * sizeof(std::int32_t);
}

}  // namespace

StepInputs::StepInputs(const std::shared_ptr<const device::Driver>& driver,
                       const EngineConfig& config, const model::CacheGroups& groups)
    : groups_(groups),
      fixed_(driver, fixed_bytes(config, groups)),
      overflow_(driver),
      sampler_(driver) {}

void StepInputs::upload(const Step& step, int padded_rows, Stream stream) {
  std::byte* staged = fixed_.stage();
  const auto count = static_cast<int>(step.chunks.size());
  auto* header = new (staged) ops::StepHeader{.chunks = count,
                                              .requests = count - step.redraws,
                                              .proposers = step.proposers,
                                              .tokens = step.tokens,
                                              .rows = step.rows,
                                              .padded_rows = padded_rows};
  auto* next_request = reinterpret_cast<ops::SeatChunk*>(header + 1);
  ops::SeatChunk* next_redraw = next_request + header->requests;
  const std::span<const ops::SampleRule> rules = sampler_.upload_edits(step, stream);
  words_.clear();
  int first_token = 0;
  int proposer = 0;
  int proposer_pages = 0;
  for (const auto [index, common_pages] : line_up(step, groups_)) {
    const Chunk& chunk = step.chunks[index];
    ops::SeatChunk& entry = *(chunk.tokens() > 0 ? next_request : next_redraw)++;
    entry = describe(chunk);
    entry.first_token = std::exchange(first_token, first_token + chunk.tokens());
    entry.common_pages = common_pages;
    entry.rule = rules[index];
    if (chunk.is_constrained()) entry.mask_words = sampler_.mask_words();
    proposer_pages = std::min(proposer_pages, common_pages);
    if (chunk.proposals == 0) continue;
    entry.proposer = proposer++;
    entry.proposer_pages = std::exchange(proposer_pages, std::numeric_limits<int>::max());
  }

  std::size_t used = sizeof(ops::StepHeader) + count * sizeof(ops::SeatChunk);
  const auto words = std::as_bytes(std::span(words_));
  if (used + words.size() <= fixed_.size()) {
    header->words = reinterpret_cast<const std::int32_t*>(fixed_.device_data() + used);
    std::ranges::copy(words, staged + used);
    used += words.size();
  } else {
    device::StagedBuffer& overflow = overflow_.reserve(words.size(), stream);
    header->words = reinterpret_cast<const std::int32_t*>(overflow.device_data());
    std::ranges::copy(words, overflow.stage());
    overflow.upload(words.size(), stream);
  }
  fixed_.upload(used, stream);
}

ops::SeatChunk StepInputs::describe(const Chunk& chunk) {
  const Request& request = *chunk.request;
  ops::SeatChunk entry{.seat = chunk.seat,
                       .tokens = chunk.tokens(),
                       .drafts = chunk.drafts,
                       .is_decode = chunk.is_decode,
                       .draws = chunk.draws,
                       .has_penalties = request.params.has_penalties(),
                       .is_ahead = chunk.unknown > 0,
                       .begin = chunk.begin,
                       .first_row = chunk.first_row,
                       .scores = chunk.scores,
                       .first_scored = chunk.first_scored - chunk.begin,
                       .score_alternatives = request.params.prompt_logprobs.value_or(0),
                       .proposals = chunk.proposals,
                       .first_new_page = chunk.first_new_page,
                       .new_pages = chunk.new_pages,
                       .skipped = chunk.skipped,
                       .pages_at = static_cast<std::int32_t>(words_.size())};
  for (const PageTable& table : request.cache.tables) {
    add_words(std::span(table.pages).subspan(chunk.first_new_page, chunk.new_pages));
  }
  entry.states_at = add_words(chunk.state_read);
  words_.resize(entry.states_at + groups_.state_parts, model::StateInputs::none);
  add_words(chunk.state_written);
  if (!chunk.is_decode) {
    add_words(std::span(request.tokens).subspan(chunk.begin - chunk.skipped, chunk.skipped));
    entry.prompt_at = add_words(std::span(request.tokens).subspan(chunk.begin, chunk.tokens() + 1));
  }
  return entry;
}

std::int32_t StepInputs::add_words(std::span<const std::int32_t> words) {
  words_.insert(words_.end(), words.begin(), words.end());
  return static_cast<std::int32_t>(words_.size() - words.size());
}

}  // namespace octavo::engine
