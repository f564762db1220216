// The team that shares a step's loops among CPU threads.

#include "device/cpu/threads.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "octavo/error.h"

namespace octavo::device {
namespace {

TEST(Team, RunsEachTaskOnceBeforeItsLoopEnds) {
  constexpr int threads = 4;
  with_team(threads, [] {
    for (int loop = 0; loop < 20000; ++loop) {
      std::vector<int> runs(loop % 9);
      parallel_for(threads, std::ssize(runs), [&](std::int64_t task, int thread) {
        runs[task] += thread < threads ? 1 : 100;
      });
      ASSERT_EQ(runs, std::vector<int>(loop % 9, 1));
    }
  });
}

TEST(Team, WakesHelpersThatFellAsleep) {
  with_team(2, [] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    // The first task waits for the second to start, which takes another thread.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    std::atomic<int> started = 0;
    std::atomic<int> met = 0;
    parallel_for(2, 2, [&](std::int64_t /*task*/, int /*thread*/) {
      ++started;
      while (started < 2 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      met += started == 2;
    });
    EXPECT_EQ(met, 2);
  });
}

TEST(Team, PassesAnExceptionOnAndLeavesLoopsWorking) {
  EXPECT_THROW(with_team(2, [] { throw OutOfMemory("test"); }), OutOfMemory);
  std::atomic<std::int64_t> sum = 0;
  parallel_for(2, 5, [&](std::int64_t task, int /*thread*/) { sum += task; });
  EXPECT_EQ(sum, 10);
}

}  // namespace
}  // namespace octavo::device
