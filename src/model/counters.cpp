#include "model/counters.h"

#include <atomic>

namespace octavo::model {

Counters::Counters(Device device, int pairs)
    : driver_(device::open(device)),
      stream_(driver_->make_stream()),
      counts_(*driver_, DType::i64, {pairs, 2}) {
  driver_->fill(counts_.data, 0, counts_.bytes(), *stream_);
  driver_->synchronize(*stream_);
}

std::vector<Counters::Pair> Counters::read() const {
  std::vector<Pair> pairs(counts_.shape[0]);
  if (counts_.device.is_cuda()) {
    driver_->copy(pairs.data(), counts_.data, counts_.bytes(), *stream_);
    driver_->synchronize(*stream_);
    return pairs;
  }
  auto* counter = counts_.as<std::int64_t>();
  for (Pair& pair : pairs) {
    for (std::int64_t& count : pair) count = std::atomic_ref(*counter++).load();
  }
  return pairs;
}

}  // namespace octavo::model
