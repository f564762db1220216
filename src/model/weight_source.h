#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <string_view>

#include "device/tensor.h"
#include "model/checkpoint.h"
#include "model/layout.h"
#include "model/rank.h"

namespace octavo::model {

/// Where the parts of a model get their weights. Without a checkpoint, those are random.
class WeightSource {
 public:
  /// One that checks and counts the weights, reads only vectors and scales, and makes nothing.
  WeightSource(DType dtype, const Checkpoint* checkpoint)
      : dtype_(dtype), checkpoint_(checkpoint) {}
  /// One that puts them on the rank's device. It throws `Error` if `keep_going` says no.
  WeightSource(DType dtype, const Checkpoint* checkpoint, const Rank& rank, KeepGoing keep_going);

  std::unique_ptr<ops::Matrix> matrix(const WeightSpec& spec, const Layout& layout);
  // Both are float32, and absent if their spec is.
  device::Tensor gains(const VectorSpec& spec, const Sections& sections) {
    return vector(spec, sections, 1, 0);
  }
  /// With a `stack`, it has a row for each of so many experts.
  device::Tensor bias(const VectorSpec& spec, const Sections& sections, int stack = 0) {
    return vector(spec, sections, 0, stack);
  }
  /// A depthwise convolution, as [taps, channels].
  device::Tensor convolution(const VectorSpec& spec, const Sections& sections, int taps) {
    return vector(spec, sections, 1.0F / static_cast<float>(taps), 0, taps);
  }
  /// A vector of one element, which stays on the host. It is 1 if it is absent or random.
  float factor(const VectorSpec& spec) const;

  /// Whether a matrix that is read by row cannot serve a GEMM too.
  bool packs_all() const { return rank_ != nullptr && rank_->ops.needs_packed_weights(); }

  /// Of all so far. If they were only counted, that leaves out padding.
  std::size_t bytes() const { return bytes_; }
  /// The `Matrix::kind`s of the matrices that ranks share, and of any narrow one.
  const std::set<std::string_view>& kinds() const { return kinds_; }

 private:
  /// Without a checkpoint, every element is `dummy` × the spec's factor.
  device::Tensor vector(const VectorSpec& spec, const Sections& sections, float dummy, int stack,
                        int taps = 0);
  std::unique_ptr<ops::Matrix> stored_matrix(const WeightSpec& spec, const Layout& layout);
  std::unique_ptr<ops::Matrix> narrow_matrix(const WeightSpec& spec, const Layout& layout);
  std::unique_ptr<ops::Matrix> random_matrix(const WeightSpec& spec, const Layout& layout);
  /// Counts a matrix that is not made.
  std::nullptr_t count(const ops::MatrixShape& shape, const ops::WeightFormat& format);

  DType dtype_;
  const Checkpoint* checkpoint_;
  const Rank* rank_ = nullptr;
  KeepGoing keep_going_ = [] { return true; };
  std::unique_ptr<ops::MatrixMaker> maker_;
  std::size_t bytes_ = 0;
  std::set<std::string_view> kinds_;
  // Random matrices so far. Those that every rank holds are counted apart, and so seeded alike.
  std::uint64_t own_ = 0;
  std::uint64_t common_ = std::uint64_t{1} << 32;
};

}  // namespace octavo::model
