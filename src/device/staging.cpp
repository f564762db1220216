#include "device/staging.h"

#include <bit>
#include <utility>

#include "core/check.h"

namespace octavo::device {

StagedBuffer::StagedBuffer(std::shared_ptr<const Driver> driver, std::size_t bytes)
    : driver_(std::move(driver)), size_(bytes), device_(driver_->allocate(bytes)) {
  for (Turn& turn : turns_) turn = {driver_->allocate_pinned(bytes), driver_->make_event()};
}

std::byte* StagedBuffer::stage() {
  turns_[next_].copied->wait();
  return static_cast<std::byte*>(turns_[next_].pinned.get());
}

void StagedBuffer::upload(std::size_t bytes, Stream stream) {
  require(bytes <= size_, "device.upload: ", bytes, " bytes do not fit a buffer of ", size_);
  driver_->copy(device_.get(), turns_[next_].pinned.get(), bytes, stream);
  turns_[next_].copied->record(stream);
  next_ = (next_ + 1) % depth;
}

GrowingBuffer::GrowingBuffer(std::shared_ptr<const Driver> driver) : driver_(std::move(driver)) {
  constexpr std::size_t initial_bytes = std::size_t{1} << 18;
  buffer_ = std::make_unique<StagedBuffer>(driver_, initial_bytes);
}

StagedBuffer& GrowingBuffer::reserve(std::size_t bytes, Stream stream) {
  if (bytes > size()) {
    driver_->synchronize(stream);
    buffer_ = std::make_unique<StagedBuffer>(driver_, std::bit_ceil(bytes));
  }
  return *buffer_;
}

}  // namespace octavo::device
