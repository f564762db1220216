#pragma once

#include <cstddef>
#include <vector>

#include "device/tensor.h"
#include "engine/config.h"
#include "model/mixer.h"
#include "ops/seats.h"

namespace octavo::engine {

/// One rank's seats, and the arrays that `Ops::begin_step` derives from them. All have fixed
/// addresses, as a captured graph needs.
class Seats {
 public:
  Seats(const device::Driver& driver, const EngineConfig& config, const model::CacheGroups& groups);

  /// For any step of at most so many tokens.
  ops::SeatedStep step(const ops::StepHeader* header, int tokens) const;
  model::Inputs model_inputs(int tokens) const;
  /// int32 [count]: the tokens that need logits, with -1 for a saved row and for padding.
  TensorView rows(int count) const;
  const ops::SampleRule* rules() const { return arrays_.rules; }
  /// One for each row.
  ops::Sample* samples() const { return samples_; }

  std::size_t bytes() const { return bytes_; }

 private:
  template <class T>
  T* allocate(const device::Driver& driver, std::size_t count);

  Device device_;
  std::vector<device::Allocation> memory_;
  std::size_t bytes_ = 0;
  ops::Seats seats_;
  ops::StepArrays arrays_;
  ops::Sample* samples_;
};

}  // namespace octavo::engine
