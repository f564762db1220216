#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/integer.h"
#include "device/staging.h"
#include "engine/config.h"
#include "engine/staged_states.h"
#include "engine/step.h"
#include "engine/step_batches.h"
#include "model/decoder.h"
#include "octavo/attention.h"

namespace octavo::engine {

/// A step as the device reads it. Every array has a fixed address, as a captured graph needs, and
/// one upload fills them all. A model with states makes a second.
///
/// Token edits and masks have no useful bound. Only the rules point to them, so they live in
/// buffers that can grow, and that are uploaded only in steps that have any.
class StepInputs {
 public:
  StepInputs(std::shared_ptr<const device::Driver> driver, const EngineConfig& config,
             const model::CacheGroups& groups);

  /// Queues the upload of `step`, which must be the one scheduled last, padded to so many tokens
  /// and rows. Padding writes nothing to the cache, and draws nothing.
  void upload(const Step& step, int tokens, int rows, Stream stream);
  /// Queues the upload of its grammars' masks, which only the sampler reads.
  void upload_masks(const Step& step, Stream stream);

  // Of the step uploaded last.
  model::Inputs model_inputs(int tokens) const;
  /// int32 [count]: the tokens of the step that need logits, with -1 for a saved row and for
  /// padding.
  TensorView rows(int count) const;
  const ops::SampleRule* rules() const { return on_device_.rules; }
  /// One for each group of pages.
  std::span<const attention::Batch> batches() const { return batches_.batches(); }

  /// Of device memory.
  std::size_t bytes() const;

 private:
  /// Arrays of `max_tokens` each, in one buffer. The rules go last, so only those in use are sent.
  struct Arrays {
    static constexpr std::size_t bytes_per_token(int groups) {
      return groups * sizeof(std::int64_t) + 3 * sizeof(std::int32_t) + sizeof(ops::SampleRule);
    }

    Arrays(std::byte* base, int max_tokens, int groups);

    std::int64_t* slots;  ///< one array for each group
    std::int32_t* tokens;
    std::int32_t* positions;
    std::int32_t* rows;
    ops::SampleRule* rules;
  };

  // `first` is the index, in the step, of the chunk's first token.
  void write_tokens(const Chunk& chunk, int first, const Arrays& staged) const;
  void write_rules(const Chunk& chunk, int first, const Arrays& staged) const;
  /// Uploads the edits and the allowed tokens, and points the staged rules to them.
  void upload_edits(const Step& step, ops::SampleRule* rules, Stream stream);
  /// Points the staged rules to where `upload_masks` will put the masks.
  void place_masks(const Step& step, ops::SampleRule* rules, Stream stream);
  void reserve(std::unique_ptr<device::StagedBuffer>& buffer, std::size_t bytes, Stream stream);

  std::shared_ptr<const device::Driver> driver_;
  int capacity_;  ///< in tokens; rounded up so that every array is aligned
  Divisor page_size_;
  int groups_;  ///< of pages
  device::StagedBuffer fixed_;
  Arrays on_device_;
  std::unique_ptr<device::StagedBuffer> edits_;
  std::unique_ptr<device::StagedBuffer> masks_;
  std::vector<std::size_t> masked_chunks_;  ///< indices into the step, in the order of `masks_`
  std::size_t mask_words_ = 0;
  StepBatches batches_;
  std::optional<StagedStates> states_;
};

}  // namespace octavo::engine
