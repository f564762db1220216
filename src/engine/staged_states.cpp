#include "engine/staged_states.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace octavo::engine {

StagedStates::StagedStates(std::shared_ptr<const device::Driver> driver, int max_requests,
                           int parts)
    : device_(driver->device()),
      max_requests_(max_requests),
      parts_(parts),
      buffer_(std::move(driver), sizeof(std::int32_t) * (2 + 2 * parts) * max_requests) {}

model::StateInputs StagedStates::view(std::byte* base, int requests) const {
  const TensorView packed =
      TensorView::dense(base, DType::i32, device_, {2 + 2 * parts_, max_requests_});
  return model::StateInputs::of(packed.slice(1, 0, requests));
}

void StagedStates::upload(const Step& step, Stream stream) {
  std::byte* base = buffer_.stage();
  std::fill_n(base, buffer_.size(), std::byte{0});
  const model::StateInputs staged = view(base, max_requests_);
  int request = 0;
  int first_row = 0;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.tokens() == 0) continue;
    staged.first_rows.as<std::int32_t>()[request] = first_row;
    staged.counts.as<std::int32_t>()[request] = chunk.tokens();
    for (int part = 0; part < parts_; ++part) {
      const int place = part * max_requests_ + request;
      staged.reads.as<std::int32_t>()[place] =
          chunk.state_read.empty() ? model::StateInputs::none : chunk.state_read[part];
      staged.writes.as<std::int32_t>()[place] = chunk.state_written[part];
    }
    first_row += chunk.tokens();
    ++request;
  }
  buffer_.upload(buffer_.size(), stream);
}

model::StateInputs StagedStates::inputs(int tokens) const {
  return view(buffer_.device_data(), std::min(tokens, max_requests_));
}

}  // namespace octavo::engine
