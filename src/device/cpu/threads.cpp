#include "device/cpu/threads.h"

#include <omp.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <limits>

namespace octavo::device {
namespace {

/// The cores' worth of time that the control group grants. More threads than that are throttled,
/// and the rest then spin while they wait for them.
int read_cpu_quota() {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::numeric_limits<int>::max();
  return static_cast<int>(ceil_div(quota, period));
}

/// Returns once `value` is no longer `old`. Spins through the gap between two ops, and then sleeps:
/// a longer wait means that another thread needs the core more.
void await_change(const std::atomic<int>& value, int old) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (value == old) {
    if (std::chrono::steady_clock::now() > deadline) value.wait(old);
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

/// Passes one loop at a time from a leader, thread 0, to whichever helpers are running.
class Team {
 public:
  explicit Team(int size) : size_(size) {}

  int size() const { return size_; }

  void run(std::int64_t tasks, TaskFunction function, const void* context) {
    loop_ = {.tasks = tasks, .function = function, .context = context};
    const int finished = finished_loops_;
    unfinished_ = tasks;
    unclaimed_ = tasks;
    announce(news_);
    take_tasks(0);
    await_change(finished_loops_, finished);
  }

  void dismiss() {
    dismissed_ = true;
    announce(news_);
  }

  /// Returns once the team is dismissed.
  void help(int thread) {
    for (int seen = news_; !dismissed_; seen = news_) {
      take_tasks(thread);
      await_change(news_, seen);
    }
  }

 private:
  struct Loop {
    std::int64_t tasks = 0;
    TaskFunction function = nullptr;
    const void* context = nullptr;
  };

  static void announce(std::atomic<int>& counter) {
    ++counter;
    counter.notify_all();
  }

  void take_tasks(int thread) {
    // A claim keeps its loop from ending, so `loop_` may be read after one, and only then.
    for (std::int64_t left = unclaimed_--; left > 0; left = unclaimed_--) {
      loop_.function(loop_.context, loop_.tasks - left, thread);
      if (--unfinished_ == 0) announce(finished_loops_);
    }
  }

  int size_;
  Loop loop_;
  std::atomic<std::int64_t> unclaimed_ = 0;
  std::atomic<std::int64_t> unfinished_ = 0;
  std::atomic<int> finished_loops_ = 0;
  std::atomic<int> news_ = 0;  ///< changes with each loop, and at the dismissal
  std::atomic<bool> dismissed_ = false;
};

/// The team that this thread leads, if any. Like OpenMP's own, it is implied by the call stack.
Team*& current_team() {
  thread_local Team* team = nullptr;
  return team;
}

}  // namespace

int thread_count() {
  static const int limit =
      std::getenv("OMP_NUM_THREADS") ? std::numeric_limits<int>::max() : read_cpu_quota();
  return std::min(omp_get_max_threads(), limit);
}

void share_threads(int sharers) { omp_set_num_threads(std::max(1, thread_count() / sharers)); }

void with_team(int threads, const std::function<void()>& work) {
  if (threads == 1 || current_team()) return work();
  Team team(threads);
  std::exception_ptr failure;  // an exception may not leave a parallel region
#pragma omp parallel num_threads(threads)
  if (omp_get_thread_num() == 0) {
    current_team() = &team;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    current_team() = nullptr;
    team.dismiss();
  } else {
    team.help(omp_get_thread_num());
  }
  if (failure) std::rethrow_exception(failure);
}

void run_tasks(int threads, std::int64_t tasks, TaskFunction function, const void* context) {
  if (threads == 1 || tasks <= 1) {
    for (std::int64_t task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  if (Team* team = current_team(); team && team->size() <= threads) {
    return team->run(tasks, function, context);
  }
  // A region keeps its size even for fewer tasks: libgomp ends the threads that it leaves out.
  std::atomic<std::int64_t> next = 0;
#pragma omp parallel num_threads(threads)
  for (std::int64_t task = next++; task < tasks; task = next++) {
    function(context, task, omp_get_thread_num());
  }
}

}  // namespace octavo::device
