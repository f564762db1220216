#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/constraint.h"

namespace octavo::engine {

/// Threads that update constraints, in the order posted. They start when they are first needed.
class MaskWorkers {
 public:
  using Constraints = std::vector<std::shared_ptr<Constraint>>;

  explicit MaskWorkers(int max_threads) : max_threads_(max_threads) {}
  /// Waits for the updates that have begun, and drops the others.
  ~MaskWorkers();

  void post(const Constraints& constraints);

 private:
  void work();
  /// Null once it is time to stop.
  std::shared_ptr<Constraint> next();

  int max_threads_;
  std::mutex mutex_;
  std::condition_variable work_came_;
  std::deque<std::shared_ptr<Constraint>> queue_;
  bool is_closed_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace octavo::engine
