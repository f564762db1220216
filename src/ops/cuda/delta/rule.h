#pragma once

#include "device/tensor.h"
#include "ops/cuda/queue.h"
#include "ops/delta.h"
#include "ops/scratch.h"

namespace octavo::ops::cuda::delta {

/// The delta rule on one stream: it checks a call, and launches the kernels that the step may need.
class Rule {
 public:
  Rule(const device::Driver& driver, Stream stream);

  static ScratchNeed need(const DeltaShape& shape, std::int64_t tokens);
  void run(const DeltaRule& args, Scratch& scratch) const;

 private:
  Queue queue_;
  device::Tensor arrivals_;  ///< see `recur`
};

}  // namespace octavo::ops::cuda::delta
