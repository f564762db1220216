#include "device/rendezvous.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace octavo::device {

std::int64_t Rendezvous::wait(std::int64_t value, bool can_break) {
  std::unique_lock lock(mutex_);
  if (can_break) throw_if_failed();
  const std::uint64_t meeting = meetings_;
  least_ = std::min(least_, value);
  if (++arrived_ == size_) {
    arrived_ = 0;
    result_ = std::exchange(least_, none);
    ++meetings_;
    changed_.notify_all();
    return result_;
  }

  // Ranks do equal work, so the others usually come sooner than a sleeper could be woken.
  lock.unlock();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (std::chrono::steady_clock::now() < deadline) {
    if (meetings_ != meeting) return result_;
    std::this_thread::yield();
  }
  lock.lock();
  changed_.wait(lock, [&] { return meetings_ != meeting || (can_break && has_failed_); });
  if (meetings_ == meeting) throw_if_failed();
  return result_;
}

void Rendezvous::fail(const std::exception_ptr& failure) {
  const std::scoped_lock lock(mutex_);
  if (has_failed_) return;
  failure_ = failure;
  has_failed_ = true;
  changed_.notify_all();
}

void Rendezvous::throw_if_failed() const {
  if (has_failed_) std::rethrow_exception(failure_);
}

}  // namespace octavo::device
