#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "core/integer.h"

namespace octavo::device {

/// OpenMP's thread count. Unless OMP_NUM_THREADS is set, a container's CPU quota caps it.
int thread_count();
/// Leaves the calling thread an equal share of that, for work beside `sharers` - 1 others like it.
void share_threads(int sharers);

/// Runs `work` on this thread, while the rest of an OpenMP team stands by for its `parallel_for`s.
///
/// A parallel region waits for every thread, so on a busy machine each costs a time slice. Within a
/// team, a loop only waits for the tasks that were started, and makes no system call.
void with_team(int threads, const std::function<void()>& work);

using TaskFunction = void (*)(const void* context, std::int64_t task, int thread);

/// `parallel_for` without its types.
void run_tasks(int threads, std::int64_t tasks, TaskFunction function, const void* context);

/// Calls `body(task, thread)` for each task, with `thread` below `threads`. Tasks start in order,
/// on whichever thread is free. `body` must neither throw nor start a loop of its own.
template <class Body>
void parallel_for(int threads, std::int64_t tasks, const Body& body) {
  const TaskFunction call = [](const void* context, std::int64_t task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  run_tasks(threads, tasks, call, &body);
}

/// Calls `body(row)` for each row of a cheap pass over `width` elements a row. A small job stays on
/// the calling thread, where it ends sooner than another thread could join in.
template <class Body>
void for_each_row(int threads, std::int64_t rows, std::int64_t width, const Body& body) {
  constexpr std::int64_t task_elements = 1 << 15;
  const std::int64_t step = ceil_div(task_elements, std::max<std::int64_t>(width, 1));
  parallel_for(threads, ceil_div(rows, step), [&](std::int64_t task, int /*thread*/) {
    const std::int64_t end = std::min(rows, (task + 1) * step);
    for (std::int64_t row = task * step; row < end; ++row) body(row);
  });
}

}  // namespace octavo::device
