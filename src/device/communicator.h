#pragma once

#include <cstdint>

#include "octavo/tensor.h"

namespace octavo::device {

/// One rank's link to the other threads that hold shards of the same model. All must make the same
/// calls in the same order. Once any has failed, the calls throw its failure.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Replaces a dense tensor of activations or of float32, on every rank, by its sum over the
  /// ranks. On a GPU that is only queued, and a graph may capture it if every rank captures at the
  /// same time.
  virtual void all_reduce(const TensorView& tensor, Stream stream) = 0;
  /// Waits for the other ranks' threads, not for their devices, and returns the least `value`.
  virtual std::int64_t least(std::int64_t value) = 0;

  void meet() { least(0); }
  bool all(bool holds) { return least(holds ? 1 : 0) == 1; }
};

/// The only rank of a model that is not sharded: its sums are already complete.
class SoleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void all_reduce(const TensorView& /*tensor*/, Stream /*stream*/) override {}
  std::int64_t least(std::int64_t value) override { return value; }
};

}  // namespace octavo::device
