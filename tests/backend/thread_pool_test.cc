#include "backend/cpu/runtime/thread_pool.h"

#include <gtest/gtest.h>

#include <chrono>
#include <ctime>

#include "base/error.h"

namespace lockstep::cpu {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPool, VisitsEveryItemOnce) {
  ThreadPool pool(5);
  for (int loop = 0; loop < 3000; ++loop) {
    std::vector<int> visits(loop % 97);
    pool.for_each(std::ssize(visits), 1 + loop % 5, [&](int64_t item, int) { ++visits[item]; });
    ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
  }
}

TEST(ThreadPool, IdleWorkersSleepAndWakeAgain) {
  ThreadPool pool(3);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(300ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);

  // No item can end until all three threads hold one.
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  pool.for_each(3, 1, [&](int64_t, int) {
    ++arrived;
    while (arrived < 3 && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(1ms);
    if (arrived == 3) ++met;
  });
  EXPECT_EQ(met, 3);
}

TEST(ThreadPool, PassesAFailureOnAndKeepsWorking) {
  ThreadPool pool(2);
  const auto fail_once = [](int64_t item, int) {
    if (item == 70) fail("item {}", item);
  };
  EXPECT_THROW(pool.for_each(100, 1, fail_once), Error);
  std::atomic<int> count = 0;
  pool.for_each(100, 1, [&](int64_t, int) { ++count; });
  EXPECT_EQ(count, 100);
}

}  // namespace
}  // namespace lockstep::cpu
