#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/staging.h"
#include "engine/step.h"

namespace octavo::engine {

/// The rules of a step's draws, and the token edits and masks that they point to. Those have no
/// useful bound, so they live in buffers that can grow, and that are uploaded only in steps that
/// have any.
class SamplerInputs {
 public:
  explicit SamplerInputs(const std::shared_ptr<const device::Driver>& driver)
      : edits_(driver), masks_(driver) {}

  /// Queues the upload of the edits and the allowed tokens. Returns a rule for each chunk.
  std::span<const ops::SampleRule> upload_edits(const Step& step, Stream stream);
  /// Queues the upload of the same step's grammars' masks.
  void upload_masks(const Step& step, Stream stream);
  /// The size of each of those. A chunk has one for each draw.
  int mask_words() const { return mask_words_; }

  /// Of device memory.
  std::size_t bytes() const { return edits_.size() + masks_.size(); }

 private:
  void place_edits(const Step& step, Stream stream);
  /// Points the rules to where `upload_masks` will put the masks.
  void place_masks(const Step& step, Stream stream);

  device::GrowingBuffer edits_;
  device::GrowingBuffer masks_;
  std::vector<ops::SampleRule> rules_;
  std::vector<std::size_t> masked_chunks_;  ///< indices into the step, in the order of `masks_`
  int mask_words_ = 0;
  std::size_t masks_bytes_ = 0;
};

}  // namespace octavo::engine
