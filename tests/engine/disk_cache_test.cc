// The prefix cache on disk beside all else that the scheduler does. tests/python/server has the files' mishaps.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "engine/driver.h"
#include "engine/fake_model.h"

namespace lockstep {
namespace {

struct Kind {
  bool has_pages;
  bool has_slots;
};

class DiskCacheTest : public testing::TestWithParam<Kind> {
 protected:
  DiskCacheTest() {
    options_.facts.has_pages = GetParam().has_pages;
    options_.facts.has_slots = GetParam().has_slots;
    options_.facts.capacity = {.pages = 40, .slots = 10, .host_pages = 8, .host_slots = 2};
    options_.facts.context = 1024;
  }
  ~DiskCacheTest() override { std::filesystem::remove_all(engine_.cache_folder); }

  int below(int limit) { return static_cast<int>(chance_() % limit); }

  // Most go on from an earlier one. Some differ from it in nothing but the adapter or an image.
  Request next_request() {
    Request request = past_.empty() ? Request() : past_[below(length(past_))];
    if (length(request.prompt) > 800 || below(8) == 0) request = {};
    for (int added = request.prompt.empty() ? 300 : below(150); added > 0; --added) request.prompt.push_back(below(48));
    if (below(8) == 0) request.adapter = fake_adapter(below(3));
    if (below(8) == 0) request.spans = {made_up_image(below(2), 60, 3, 3, options_.facts.hidden)};
    request.seed = chance_();
    request.choices = 1 + below(2);
    request.max_tokens = 1 + below(20);
    return request;
  }

  FakeOptions options_;
  const EngineOptions engine_{.cache_folder = testing::TempDir() + "disk-cache-" + std::to_string(getpid())};
  std::mt19937 chance_{1};
  std::vector<Request> past_;
};

TEST_P(DiskCacheTest, RepliesKeepTheirBitsAcrossRestartsCancellationsAndPreemptions) {
  int64_t restored = 0;
  for (int life = 0; life < 8; ++life) {
    FakeModel model(options_);
    Driver driver(model, engine_);
    std::vector<Request> requests;
    while (length(requests) < 8) {
      const int id = driver.add(requests.emplace_back(next_request()));
      for (int steps = below(6); steps > 0; --steps) driver.step();
      if (below(6) == 0) driver.scheduler().cancel(id);
      if (below(4) == 0) driver.scheduler().preempt_youngest();
    }
    driver.finish();
    driver.scheduler().save_all();
    restored += driver.statistics().disk_cache_tokens;
    for (int id = 0; id < length(requests); ++id) {
      FakeModel fresh(options_);
      ASSERT_EQ(difference(driver[id], run_alone(fresh, requests[id])), "") << "life " << life << ", request " << id;
      Request& turn = past_.emplace_back(requests[id]);
      turn.prompt = joined(turn.prompt, ids_of(driver[id].replies.at(0)));
    }
  }
  EXPECT_GT(restored, 3000);
}

INSTANTIATE_TEST_SUITE_P(Models, DiskCacheTest,
                         testing::Values(Kind{true, false}, Kind{true, true}, Kind{false, true}));

}  // namespace
}  // namespace lockstep
