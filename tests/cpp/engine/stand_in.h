#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "device/packer.h"
#include "engine/answers.h"
#include "model/mixer.h"

namespace octavo::engine {

/// Stands in for a model's layers, and keeps its cache in frames as the real ones do.
///
/// A slot holds a digest of all tokens up to its own, and so does each part of a state. A token's
/// row is a digest of all slots that it sees, and of its state. So one wrong page, state, position
/// or token changes it, and so do two groups that use one frame at once.
class StandIn {
 public:
  /// A window must be at least 2.
  StandIn(model::CacheGroups groups, int frames);

  device::Plane plane() {
    return {reinterpret_cast<std::byte*>(cells_.data()), frame_cells_ * sizeof(std::uint64_t)};
  }

  /// The row of each of a step's tokens.
  std::vector<std::uint64_t> run(const model::Inputs& inputs);

  /// One text, read token by token with everything kept, and no pages.
  class Reference {
   public:
    explicit Reference(const model::CacheGroups& groups);
    std::uint64_t row(std::int32_t token);

   private:
    const model::CacheGroups& groups_;
    std::vector<std::vector<std::uint64_t>> slots_;  ///< [groups, tokens]
    std::vector<std::vector<std::uint64_t>> sums_;   ///< over the slots before each position
    std::vector<std::uint64_t> state_;               ///< [parts]
  };

 private:
  std::uint64_t& slot(int group, std::int64_t id);
  void attend(int group, const model::Inputs& inputs, std::vector<std::uint64_t>& rows);
  void recur(int part, const model::Inputs& inputs, std::vector<std::uint64_t>& rows);

  model::CacheGroups groups_;
  std::size_t frame_cells_ = 1;
  std::vector<std::uint64_t> cells_;
};

}  // namespace octavo::engine
