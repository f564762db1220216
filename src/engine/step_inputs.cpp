#include "engine/step_inputs.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "core/integer.h"

namespace octavo::engine {
namespace {

constexpr std::size_t initial_bytes = std::size_t{1} << 18;
/// Dividing by a smaller temperature could overflow, and would give the greedy answer if not.
constexpr float min_temperature = 1e-5F;

std::size_t edit_bytes(const Request& request) {
  return request.edits.size() * sizeof(ops::TokenEdit);
}

std::size_t mask_bytes(const Request& request) {
  return round_up(request.allowed.size() * sizeof(std::uint32_t), sizeof(ops::TokenEdit));
}

/// The tokens that both its grammar and its options allow.
void write_mask(const Request& request, std::uint32_t* target) {
  const Mask& mask = request.constraint->mask();
  if (request.allowed.empty()) {
    std::ranges::copy(mask, target);
  } else {
    std::ranges::transform(mask, request.allowed, target, std::bit_and{});
  }
}

ops::SampleRule draw_rule(const SamplingParams& params, int position) {
  return {.temperature = params.temperature < min_temperature ? 0 : params.temperature,
          .min_p = params.min_p,
          .top_k = std::max(params.top_k, 0),
          .top_p = params.top_p,
          .seed = params.seed,
          .position = position,
          .presence_penalty = params.presence_penalty,
          .frequency_penalty = params.frequency_penalty,
          .repetition_penalty = params.repetition_penalty,
          .top_logprobs = params.logprobs.value_or(-1)};
}

}  // namespace

StepInputs::Arrays::Arrays(std::byte* base, int max_tokens, int groups)
    : slots(reinterpret_cast<std::int64_t*>(base)),
      tokens(reinterpret_cast<std::int32_t*>(slots + groups * max_tokens)),
      positions(tokens + max_tokens),
      rows(positions + max_tokens),
      rules(reinterpret_cast<ops::SampleRule*>(rows + max_tokens)) {}

StepInputs::StepInputs(std::shared_ptr<const device::Driver> driver, const EngineConfig& config,
                       const model::CacheGroups& groups)
    : driver_(std::move(driver)),
      capacity_(round_up(config.token_budget(), 64)),
      page_size_(groups.page_size),
      groups_(static_cast<int>(groups.paged.size())),
      fixed_(driver_, capacity_ * Arrays::bytes_per_token(groups_)),
      on_device_(fixed_.device_data(), capacity_, groups_),
      edits_(std::make_unique<device::StagedBuffer>(driver_, initial_bytes)),
      masks_(std::make_unique<device::StagedBuffer>(driver_, initial_bytes)),
      batches_(groups_, groups.page_size) {
  if (groups.state_parts > 0) states_.emplace(driver_, config.max_running(), groups.state_parts);
}

std::size_t StepInputs::bytes() const {
  return fixed_.size() + edits_->size() + masks_->size() + (states_ ? states_->bytes() : 0);
}

void StepInputs::upload(const Step& step, int tokens, int rows, Stream stream) {
  const Arrays staged(fixed_.stage(), capacity_, groups_);
  int first = 0;
  for (const Chunk& chunk : step.chunks) {
    write_tokens(chunk, first, staged);
    write_rules(chunk, first, staged);
    first += chunk.tokens();
  }
  std::fill(staged.tokens + step.tokens, staged.tokens + tokens, 0);
  std::fill(staged.positions + step.tokens, staged.positions + tokens, 0);
  for (int group = 0; group < groups_; ++group) {
    std::int64_t* slots = staged.slots + group * capacity_;
    std::fill(slots + step.tokens, slots + tokens, -1);
  }
  std::fill(staged.rows + step.rows, staged.rows + rows, -1);
  std::fill(staged.rules + step.rows, staged.rules + rows, ops::SampleRule{.given_token = 0});
  upload_edits(step, staged.rules, stream);
  place_masks(step, staged.rules, stream);
  fixed_.upload(fixed_.size() - (capacity_ - rows) * sizeof(ops::SampleRule), stream);
  if (states_) states_->upload(step, stream);
  batches_.describe(step);
}

void StepInputs::write_tokens(const Chunk& chunk, int first, const Arrays& staged) const {
  const Request& request = *chunk.request;
  for (int position = chunk.begin, i = first; position < chunk.end; ++position, ++i) {
    staged.tokens[i] = request.tokens[position];
    staged.positions[i] = position;
    const int index = page_size_.quotient(position);
    const int slot = position - index * page_size_.value();
    std::int64_t* target = staged.slots + i;
    for (const PageTable& table : request.cache.tables) {
      *target = std::int64_t{table.pages[index]} * page_size_.value() + slot;
      target += capacity_;
    }
  }
}

void StepInputs::write_rules(const Chunk& chunk, int first, const Arrays& staged) const {
  const Request& request = *chunk.request;
  int row = chunk.first_row;
  for (int position = chunk.first_scored; row < chunk.first_row + chunk.scores; ++position, ++row) {
    staged.rows[row] = first + position - chunk.begin;
    staged.rules[row] = {.given_token = request.tokens[position + 1],
                         .top_logprobs = request.params.prompt_logprobs.value_or(0)};
  }
  if (!chunk.draws) return;
  const int last = chunk.tokens() > 0 ? first + chunk.tokens() - 1 : -1;
  staged.rows[row] = last;
  staged.rules[row] = draw_rule(request.params, chunk.end);
  const bool last_is_placeholder = request.tokens[chunk.end - 1] < 0;
  if (last_is_placeholder && request.params.has_penalties()) {
    staged.rules[row].uncounted_token = on_device_.tokens + last;
  }
}

void StepInputs::upload_edits(const Step& step, ops::SampleRule* rules, Stream stream) {
  std::size_t bytes = 0;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.draws) bytes += edit_bytes(*chunk.request) + mask_bytes(*chunk.request);
  }
  if (bytes == 0) return;
  reserve(edits_, bytes, stream);

  std::byte* staged = edits_->stage();
  std::size_t offset = 0;
  for (const Chunk& chunk : step.chunks) {
    if (!chunk.draws) continue;
    const Request& request = *chunk.request;
    ops::SampleRule& rule = rules[chunk.first_row + chunk.scores];
    request.edits.write(chunk.end - request.prompt_length,
                        reinterpret_cast<ops::TokenEdit*>(staged + offset));
    rule.edits = reinterpret_cast<const ops::TokenEdit*>(edits_->device_data() + offset);
    rule.num_edits = static_cast<std::int32_t>(request.edits.size());
    offset += edit_bytes(request);
    if (request.allowed.empty()) continue;
    std::ranges::copy(request.allowed, reinterpret_cast<std::uint32_t*>(staged + offset));
    rule.allowed = reinterpret_cast<const std::uint32_t*>(edits_->device_data() + offset);
    offset += mask_bytes(request);
  }
  edits_->upload(bytes, stream);
}

void StepInputs::place_masks(const Step& step, ops::SampleRule* rules, Stream stream) {
  masked_chunks_.clear();
  for (std::size_t i = 0; i < step.chunks.size(); ++i) {
    if (step.chunks[i].is_constrained()) masked_chunks_.push_back(i);
  }
  if (masked_chunks_.empty()) return;
  mask_words_ = step.chunks[masked_chunks_.front()].request->constraint->mask().size();
  reserve(masks_, masked_chunks_.size() * mask_words_ * sizeof(std::uint32_t), stream);
  const auto* place = reinterpret_cast<const std::uint32_t*>(masks_->device_data());
  for (const std::size_t i : masked_chunks_) {
    rules[step.chunks[i].first_row + step.chunks[i].scores].allowed = place;
    place += mask_words_;
  }
}

void StepInputs::upload_masks(const Step& step, Stream stream) {
  auto* place = reinterpret_cast<std::uint32_t*>(masks_->stage());
  for (const std::size_t i : masked_chunks_) {
    // A chunk that has lost its draw since keeps a stale mask, and its sample is ignored.
    if (step.chunks[i].is_constrained()) write_mask(*step.chunks[i].request, place);
    place += mask_words_;
  }
  masks_->upload(masked_chunks_.size() * mask_words_ * sizeof(std::uint32_t), stream);
}

void StepInputs::reserve(std::unique_ptr<device::StagedBuffer>& buffer, std::size_t bytes,
                         Stream stream) {
  if (bytes <= buffer->size()) return;
  driver_->synchronize(stream);  // the step in flight may be reading the old buffer
  buffer = std::make_unique<device::StagedBuffer>(driver_, std::bit_ceil(bytes));
}

model::Inputs StepInputs::model_inputs(int tokens) const {
  const Device device = driver_->device();
  return {.tokens = TensorView::dense(on_device_.tokens, DType::i32, device, {tokens}),
          .positions = TensorView::dense(on_device_.positions, DType::i32, device, {tokens}),
          .slots = TensorView::dense(on_device_.slots, DType::i64, device, {groups_, capacity_})
                       .slice(1, 0, tokens),
          .states = states_ ? states_->inputs(tokens) : model::StateInputs{}};
}

TensorView StepInputs::rows(int count) const {
  return TensorView::dense(on_device_.rows, DType::i32, driver_->device(), {count});
}

}  // namespace octavo::engine
