#include "engine/sampler_inputs.h"

#include <algorithm>
#include <functional>

#include "core/integer.h"

namespace octavo::engine {
namespace {

/// Dividing by a smaller temperature could overflow, and would give the greedy answer if not.
constexpr float min_temperature = 1e-5F;

std::size_t edit_bytes(const Request& request) {
  return request.edits.size() * sizeof(ops::TokenEdit);
}

std::size_t allowed_bytes(const Request& request) {
  return round_up(request.allowed.size() * sizeof(std::uint32_t), sizeof(ops::TokenEdit));
}

/// The tokens that both its grammar and its options allow.
void write_mask(const Request& request, const Mask& mask, std::uint32_t* target) {
  if (request.allowed.empty()) {
    std::ranges::copy(mask, target);
  } else {
    std::ranges::transform(mask, request.allowed, target, std::bit_and{});
  }
}

ops::SampleRule draw_rule(const Request& request) {
  const SamplingParams& params = request.params;
  const int min_tokens = std::min(params.min_tokens, request.max_length);
  return {.temperature = params.temperature < min_temperature ? 0 : params.temperature,
          .min_p = params.min_p,
          .top_k = std::max(params.top_k, 0),
          .top_p = params.top_p,
          .seed = params.seed,
          .presence_penalty = params.presence_penalty,
          .frequency_penalty = params.frequency_penalty,
          .repetition_penalty = params.repetition_penalty,
          .stops_from = request.prompt_length + min_tokens,
          .top_logprobs = params.logprobs.value_or(-1)};
}

}  // namespace

std::span<const ops::SampleRule> SamplerInputs::upload_edits(const Step& step, Stream stream) {
  rules_.clear();
  for (const Chunk& chunk : step.chunks) rules_.push_back(draw_rule(*chunk.request));
  place_edits(step, stream);
  place_masks(step, stream);
  return rules_;
}

void SamplerInputs::place_edits(const Step& step, Stream stream) {
  std::size_t bytes = 0;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.draws) bytes += edit_bytes(*chunk.request) + allowed_bytes(*chunk.request);
  }
  if (bytes == 0) return;

  device::StagedBuffer& buffer = edits_.reserve(bytes, stream);
  std::byte* staged = buffer.stage();
  std::size_t offset = 0;
  for (std::size_t i = 0; i < step.chunks.size(); ++i) {
    const Chunk& chunk = step.chunks[i];
    if (!chunk.draws) continue;
    const Request& request = *chunk.request;
    ops::SampleRule& rule = rules_[i];
    request.edits.write(reinterpret_cast<ops::TokenEdit*>(staged + offset));
    rule.edits = reinterpret_cast<const ops::TokenEdit*>(buffer.device_data() + offset);
    rule.num_edits = static_cast<std::int32_t>(request.edits.size());
    offset += edit_bytes(request);
    if (request.allowed.empty()) continue;
    std::ranges::copy(request.allowed, reinterpret_cast<std::uint32_t*>(staged + offset));
    rule.allowed = reinterpret_cast<const std::uint32_t*>(buffer.device_data() + offset);
    offset += allowed_bytes(request);
  }
  buffer.upload(bytes, stream);
}

void SamplerInputs::place_masks(const Step& step, Stream stream) {
  masked_chunks_.clear();
  for (std::size_t i = 0; i < step.chunks.size(); ++i) {
    if (step.chunks[i].is_constrained()) masked_chunks_.push_back(i);
  }
  if (masked_chunks_.empty()) return;
  mask_words_ =
      static_cast<int>(step.chunks[masked_chunks_.front()].request->constraint->mask(0).size());
  masks_bytes_ = 0;
  for (const std::size_t i : masked_chunks_) {
    masks_bytes_ += (1 + step.chunks[i].drafts) * sizeof(std::uint32_t) * mask_words_;
  }
  const auto* place =
      reinterpret_cast<const std::uint32_t*>(masks_.reserve(masks_bytes_, stream).device_data());
  for (const std::size_t i : masked_chunks_) {
    rules_[i].allowed = place;
    place += (1 + step.chunks[i].drafts) * mask_words_;
  }
}

void SamplerInputs::upload_masks(const Step& step, Stream stream) {
  device::StagedBuffer& buffer = masks_.reserve(masks_bytes_, stream);
  auto* place = reinterpret_cast<std::uint32_t*>(buffer.stage());
  for (const std::size_t i : masked_chunks_) {
    const Chunk& chunk = step.chunks[i];
    for (int draw = 0; draw <= chunk.drafts; ++draw, place += mask_words_) {
      // A chunk that has lost its draws since keeps stale masks, and its samples are ignored.
      if (!chunk.is_constrained()) continue;
      write_mask(*chunk.request, chunk.request->constraint->mask(draw), place);
    }
  }
  buffer.upload(masks_bytes_, stream);
}

}  // namespace octavo::engine
