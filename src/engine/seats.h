#pragma once

#include <cstddef>
#include <vector>

#include "engine/config.h"
#include "model/mixer.h"
#include "ops/seats.h"

namespace octavo::engine {

/// One rank's seats, and the arrays that the device derives from them. All have fixed addresses, as
/// a captured graph needs.
class Seats {
 public:
  Seats(const device::Driver& driver, Stream stream, const EngineConfig& config,
        const model::CacheGroups& groups, bool is_first_rank = true);

  /// For any step of at most so many tokens.
  ops::SeatedStep step(const ops::StepHeader* header, int tokens) const;
  /// For a drafting model's pass, padded to so many tokens and requests.
  ops::StepArrays pass_arrays(int tokens, int requests) const;

  // Of either's arrays.
  model::Inputs model_inputs(const ops::StepArrays& arrays) const;
  /// int32 [count]: the tokens that need logits, with -1 for a saved row and for padding.
  TensorView rows(const ops::StepArrays& arrays, int count) const;

  /// `ops::Seats::accepted`, with room up to a size that ranks can sum.
  TensorView accepted() const { return accepted_; }
  std::size_t bytes() const { return bytes_; }

 private:
  template <class T>
  T* allocate(const device::Driver& driver, std::size_t count);
  ops::StepArrays allocate_arrays(const device::Driver& driver, int tokens);

  Device device_;
  std::vector<device::Allocation> memory_;
  std::size_t bytes_ = 0;
  TensorView accepted_;
  ops::Seats seats_;
  ops::StepArrays arrays_;
  ops::StepArrays pass_arrays_;  ///< null without a drafting model
};

}  // namespace octavo::engine
