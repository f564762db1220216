#include "model/saturation.h"

#include <atomic>

namespace octavo::model {

Saturation::Saturation(Device device, int layers)
    : driver_(device::open(device)),
      stream_(driver_->make_stream()),
      counts_(*driver_, DType::i64, {layers, 2}) {
  driver_->fill(counts_.data, 0, counts_.bytes(), *stream_);
  driver_->synchronize(*stream_);
}

std::vector<Saturation::Counts> Saturation::read() const {
  std::vector<Counts> layers(counts_.shape[0]);
  if (counts_.device.is_cuda()) {
    driver_->copy(layers.data(), counts_.data, counts_.bytes(), *stream_);
    driver_->synchronize(*stream_);
    return layers;
  }
  auto* counter = counts_.as<std::int64_t>();
  for (Counts& counts : layers) {
    for (std::int64_t& count : counts) count = std::atomic_ref(*counter++).load();
  }
  return layers;
}

}  // namespace octavo::model
