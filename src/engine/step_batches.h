#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/integer.h"
#include "engine/step.h"
#include "octavo/attention.h"

namespace octavo::engine {

/// The host's description of a step for the attention planner: a batch for each group of pages.
class StepBatches {
 public:
  StepBatches(int groups, int page_size)
      : page_size_(page_size), page_ids_(groups), batches_(groups) {}

  void describe(const Step& step);
  /// Of the step described last.
  std::span<const attention::Batch> batches() const { return batches_; }

 private:
  std::span<const std::int32_t> list_pages(std::size_t group);

  Divisor page_size_;
  std::vector<const PageTable*> tables_;  ///< each request's, during `describe`
  std::vector<std::int32_t> query_offsets_;
  std::vector<std::int32_t> kv_lengths_;
  std::vector<std::int32_t> page_offsets_;
  std::vector<std::vector<std::int32_t>> page_ids_;  ///< [groups]; they never shrink
  std::vector<attention::Batch> batches_;
};

}  // namespace octavo::engine
