#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/staging.h"
#include "engine/config.h"
#include "engine/sampler_inputs.h"
#include "engine/step.h"
#include "ops/seats.h"

namespace octavo::engine {

/// Tells the device about a step, in one upload to a fixed address: its chunks, their prompts'
/// tokens, and the new entries of their page tables. A step in which requests start from very long
/// prefixes makes a second upload.
class StepInputs {
 public:
  StepInputs(const std::shared_ptr<const device::Driver>& driver, const EngineConfig& config,
             const model::CacheGroups& groups);

  /// Queues the upload of `step`, which must be the one scheduled last, padded to so many rows.
  void upload(const Step& step, int padded_rows, Stream stream);
  /// Queues the upload of its grammars' masks, which only the sampler reads.
  void upload_masks(const Step& step, Stream stream) { sampler_.upload_masks(step, stream); }

  const ops::StepHeader* header() const {
    return reinterpret_cast<const ops::StepHeader*>(fixed_.device_data());
  }
  /// Of device memory.
  std::size_t bytes() const { return fixed_.size() + overflow_.size() + sampler_.bytes(); }

 private:
  /// Adds to `words_` what the result refers to.
  ops::SeatChunk describe(const Chunk& chunk);
  /// Returns the offset at which they begin.
  std::int32_t add_words(std::span<const std::int32_t> words);

  model::CacheGroups groups_;
  device::StagedBuffer fixed_;      ///< the header, the chunks, and the words if they fit
  device::GrowingBuffer overflow_;  ///< the words if they do not
  SamplerInputs sampler_;
  std::vector<std::int32_t> words_;
};

}  // namespace octavo::engine
