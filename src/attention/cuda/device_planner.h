#pragma once

#include <cstddef>

#include "attention/batch_view.h"
#include "attention/planner_model.h"
#include "device/tensor.h"

namespace octavo::attention::cuda {

/// Plans and checks batches that are on the GPU, in one kernel.
class DevicePlanner {
 public:
  /// For batches within the two limits.
  DevicePlanner(const device::Driver& driver, const PlannerModel& model, int max_requests,
                int max_query_tokens);

  void plan(const BatchView& batch, Piece* pieces, Stream stream) const;
  /// Returns the fault that a finished kernel has left, if any, and makes room for the next.
  Fault take_fault() const;

  std::size_t workspace_bytes() const { return scratch_.bytes() + tally_.bytes(); }

 private:
  PlannerModel model_;
  device::Tensor scratch_;     ///< for batches too large for shared memory
  device::Tensor tally_;       ///< where the kernel's blocks meet
  device::Allocation report_;  ///< pinned, so that the host can read it without a wait
};

}  // namespace octavo::attention::cuda
