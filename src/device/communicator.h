#pragma once

#include "octavo/tensor.h"

namespace octavo::device {

/// One rank's link to the other threads that hold shards of the same model.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Replaces a dense tensor, on every rank, by its sum over the ranks.
  virtual void all_reduce(const TensorView& tensor, Stream stream) = 0;
};

/// The only rank of a model that is not sharded: its sums are already complete.
class SoleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void all_reduce(const TensorView& /*tensor*/, Stream /*stream*/) override {}
};

}  // namespace octavo::device
