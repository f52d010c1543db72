#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "engine/fake_model.h"
#include "engine/mask_job.h"

namespace lockstep {

// Runs each job when the fake model's clock has advanced by that job's time, as a thread of its own would.
class TimedMasks final : public MaskRunner {
 public:
  TimedMasks(FakeModel& model, std::function<double(const MaskJob&)> seconds)
      : model_(model), seconds_(std::move(seconds)) {}

  void post(MaskJobs jobs) override {
    for (const auto& job : jobs) pending_.emplace(model_.now() + seconds_(*job), job);
  }

  MaskJobs take(double seconds) override {
    if (seconds > 0) {
      if (pending_.empty()) fail("the scheduler waits for a job that it never posted");
      model_.spend(std::clamp(pending_.begin()->first - model_.now(), 0.0, seconds) + 1e-9);
    }
    MaskJobs done;
    for (; !pending_.empty() && pending_.begin()->first <= model_.now(); pending_.erase(pending_.begin())) {
      done.push_back(pending_.begin()->second);
      done.back()->run();
    }
    taken_ += length(done);
    return done;
  }

  int taken() const { return taken_; }

 private:
  FakeModel& model_;
  std::function<double(const MaskJob&)> seconds_;
  std::multimap<double, std::shared_ptr<MaskJob>> pending_;
  int taken_ = 0;
};

}  // namespace lockstep
