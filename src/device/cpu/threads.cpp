#include "device/cpu/threads.h"

#include <omp.h>

#include <atomic>
#include <cstdlib>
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

}  // namespace

int thread_count() {
  static const int limit =
      std::getenv("OMP_NUM_THREADS") ? std::numeric_limits<int>::max() : read_cpu_quota();
  return std::min(omp_get_max_threads(), limit);
}

void run_tasks(int threads, std::int64_t tasks, TaskFunction function, const void* context) {
  if (threads == 1 || tasks <= 1) {
    for (std::int64_t task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  // The team keeps its size even for fewer tasks: libgomp ends the threads that a team leaves out.
  std::atomic<std::int64_t> next = 0;
#pragma omp parallel num_threads(threads)
  for (std::int64_t task = next++; task < tasks; task = next++) {
    function(context, task, omp_get_thread_num());
  }
}

}  // namespace octavo::device
