#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <limits>
#include <mutex>

namespace octavo::device {

/// A barrier for a fixed number of threads, which a failure breaks.
class Rendezvous {
 public:
  explicit Rendezvous(int size) : size_(size) {}

  /// Waits for all, and returns the least of their values. Once there is a failure, it throws that
  /// instead. Of the threads that come to one meeting, either all return or none does.
  std::int64_t meet(std::int64_t value = 0) { return wait(value, true); }
  /// Waits for all even after a failure. Nothing may throw between the last meeting and this one.
  void meet_regardless() { wait(0, false); }

  /// Any thread may call these. Only the first failure is kept.
  void fail(const std::exception_ptr& failure);
  bool has_failed() const { return has_failed_; }
  void throw_if_failed() const;

 private:
  static constexpr std::int64_t none = std::numeric_limits<std::int64_t>::max();

  std::int64_t wait(std::int64_t value, bool can_break);

  int size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int arrived_ = 0;
  std::int64_t least_ = none;   ///< of the meeting that is gathering
  std::int64_t result_ = none;  ///< of the last one, which lasts until all have come to the next
  std::atomic<std::uint64_t> meetings_ = 0;
  std::exception_ptr failure_;  ///< written once, before `has_failed_`
  std::atomic<bool> has_failed_ = false;
};

}  // namespace octavo::device
