#pragma once

#include <cstddef>
#include <memory>

#include "device/staging.h"
#include "engine/step.h"
#include "model/cache.h"

namespace octavo::engine {

/// Tells recurrent layers about a step's requests, at fixed addresses.
class StagedStates {
 public:
  StagedStates(std::shared_ptr<const device::Driver> driver, int max_requests, int parts);

  void upload(const Step& step, Stream stream);
  /// For any step of at most so many tokens.
  model::StateInputs inputs(int tokens) const;
  std::size_t bytes() const { return buffer_.size(); }

 private:
  /// The arrays, in a copy of the buffer that starts at `base`.
  model::StateInputs view(std::byte* base, int requests) const;

  Device device_;
  int max_requests_;
  int parts_;
  device::StagedBuffer buffer_;
};

}  // namespace octavo::engine
