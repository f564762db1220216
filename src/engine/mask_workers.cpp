#include "engine/mask_workers.h"

#include <utility>

namespace octavo::engine {

MaskWorkers::~MaskWorkers() {
  {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
  }
  work_came_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void MaskWorkers::post(const Constraints& constraints) {
  if (constraints.empty()) return;
  while (std::ssize(threads_) < max_threads_) threads_.emplace_back(&MaskWorkers::work, this);
  {
    const std::scoped_lock lock(mutex_);
    queue_.insert(queue_.end(), constraints.begin(), constraints.end());
  }
  if (constraints.size() == 1) {
    work_came_.notify_one();
  } else {
    work_came_.notify_all();
  }
}

void MaskWorkers::work() {
  while (const std::shared_ptr<Constraint> constraint = next()) constraint->update();
}

std::shared_ptr<Constraint> MaskWorkers::next() {
  std::unique_lock lock(mutex_);
  work_came_.wait(lock, [&] { return !queue_.empty() || is_closed_; });
  if (is_closed_) return nullptr;
  std::shared_ptr<Constraint> constraint = std::move(queue_.front());
  queue_.pop_front();
  return constraint;
}

}  // namespace octavo::engine
