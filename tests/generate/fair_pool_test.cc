#include "server/fair_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <future>

namespace lockstep {
namespace {

TEST(FairPool, ATenantWithNothingRunningStartsWhileOthersFloodThePool) {
  std::atomic<int> started = 0;
  std::promise<void> release;
  std::promise<void> served;
  {
    FairPool pool(2, 2);
    const auto block = [&started, released = release.get_future().share()] {
      ++started;
      released.wait();
    };
    for (const int tenant : {0, 1}) {
      for (int i = 0; i < 10; ++i) pool.post(tenant, block);
    }
    pool.post(2, [&] { served.set_value(); });
    EXPECT_EQ(served.get_future().wait_for(std::chrono::seconds(30)), std::future_status::ready);
    EXPECT_LE(started, 3);
    release.set_value();
  }
  EXPECT_EQ(started, 20);
}

}  // namespace
}  // namespace lockstep
