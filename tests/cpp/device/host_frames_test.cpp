#include "device/host_frames.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace octavo::device {
namespace {

using Direction = Transfer::Direction;
using Words = std::vector<std::uint32_t>;

/// A device's pool in which every word differs, and a host's pool of as many frames.
class HostFramesOn : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const Device device = GetParam() == "cuda" ? Device::cuda() : Device::cpu();
    if (device.is_cuda() && cuda_device_count() == 0) GTEST_SKIP() << "there is no CUDA device";
    driver_ = open(device);
    stream_ = driver_->make_stream();
  }

  void make_pools(int frames, const std::vector<std::size_t>& plane_bytes) {
    std::uint32_t next = 0;
    for (const std::size_t bytes : plane_bytes) {
      Words& words = first_.emplace_back(frames * bytes / sizeof(std::uint32_t));
      for (std::uint32_t& word : words) word = next++;
      void* data = memory_.emplace_back(driver_->allocate(frames * bytes)).get();
      driver_->copy(data, words.data(), frames * bytes, *stream_);
      planes_.push_back({static_cast<std::byte*>(data), bytes});
    }
    expected_ = first_;
    host_ = std::make_unique<HostFrames>(driver_, frames,
                                         std::reduce(plane_bytes.begin(), plane_bytes.end()));
    host_->attach(planes_);
  }

  /// The device's part `target` should end as part `source` began.
  void expect_move(int per_frame, int source, int target) {
    for (std::size_t plane = 0; plane < planes_.size(); ++plane) {
      const std::size_t words = planes_[plane].bytes / per_frame / sizeof(std::uint32_t);
      std::copy_n(&first_[plane][source * words], words, &expected_[plane][target * words]);
    }
  }

  void run(const std::vector<Transfer>& batch) {
    host_->queue(batch, *stream_);
    ++batches_;
    while (host_->count_finished() < batches_) continue;
    for (std::size_t plane = 0; plane < planes_.size(); ++plane) {
      Words actual(expected_[plane].size());
      driver_->copy(actual.data(), planes_[plane].data, actual.size() * sizeof(std::uint32_t),
                    *stream_);
      driver_->synchronize(*stream_);
      EXPECT_TRUE(actual == expected_[plane]) << "plane " << plane;
    }
  }

  /// Shuffles the device's parts by way of the host.
  void shuffle(int parts, int per_frame) {
    std::mt19937 random(0);
    std::vector<int> places(parts);
    std::iota(places.begin(), places.end(), 0);
    std::vector<int> targets = places;
    std::shuffle(places.begin(), places.begin() + parts / 2, random);
    std::shuffle(targets.begin(), targets.end(), random);
    std::vector<Transfer> stores;
    std::vector<Transfer> loads;
    for (int part = 0; part < parts; ++part) {
      stores.push_back({Direction::store, per_frame, part, places[part]});
      loads.push_back({Direction::load, per_frame, targets[part], places[part]});
    }
    run(stores);
    for (int part = 0; part < parts; ++part) expect_move(per_frame, part, targets[part]);
    run(loads);
  }

 private:
  std::shared_ptr<const Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  std::vector<Allocation> memory_;
  std::vector<Plane> planes_;
  std::vector<Words> first_;
  std::vector<Words> expected_;
  std::unique_ptr<HostFrames> host_;
  int batches_ = 0;
};

TEST_P(HostFramesOn, MorePartsThanOneKernelTakesComeBack) {
  make_pools(100, {768, 3 * 16, 6144});
  shuffle(300, 3);
}

TEST_P(HostFramesOn, MoreBytesThanTheStagingBufferTakesComeBack) {
  make_pools(12, {3 << 20, 40'000});
  shuffle(12, 1);
}

TEST_P(HostFramesOn, ABatchTakesEffectInOrder) {
  make_pools(4, {512, 1024});
  // The host's frame 1 is used three times, and once in halves.
  expect_move(2, 7, 2);
  expect_move(1, 2, 0);
  run({{Direction::store, 1, 0, 1},
       {Direction::store, 1, 2, 0},
       {Direction::store, 2, 7, 2},
       {Direction::load, 2, 2, 2},
       {Direction::load, 1, 0, 0},
       {Direction::store, 1, 3, 1}});
}

INSTANTIATE_TEST_SUITE_P(Devices, HostFramesOn, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace octavo::device
