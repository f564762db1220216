#pragma once

#include <functional>
#include <map>
#include <utility>

#include "core/check.h"
#include "engine/buckets.h"
#include "model/rank.h"

namespace octavo::engine {

/// A part of a step, for any number of tokens or rows. It replays a graph where it has one.
class Stage {
 public:
  /// Queues the work of so many tokens or rows. Returns false if it was cut short.
  using Work = std::function<bool(int count, const model::KeepGoing& keep_going)>;

  Stage(const model::Rank& rank, Work work) : rank_(rank), work_(std::move(work)) {}

  /// Captures a graph for each bucket up to `limit`.
  void capture(int limit, const model::KeepGoing& keep_going) {
    for (int count = 0; count < limit;) {
      require<Error>(keep_going(), "engine: interrupted");
      count = bucket_of(count + 1, limit);
      graphs_[count] =
          rank_.driver.capture(rank_.stream, [&] { work_(count, [] { return true; }); });
    }
  }

  bool queue(int count, const model::KeepGoing& keep_going) const {
    const auto graph = graphs_.find(count);
    if (graph == graphs_.end()) return work_(count, keep_going);
    if (!keep_going()) return false;
    graph->second(rank_.stream);
    return true;
  }

 private:
  model::Rank rank_;
  Work work_;
  std::map<int, device::Graph> graphs_;
};

}  // namespace octavo::engine
