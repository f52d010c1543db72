#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/device_clock.h"
#include "base/json.h"
#include "model/executor.h"

namespace lockstep {

// Stands between a scheduler and its executor, and times each step and each copy of the cache on the device.
class Timeline final : public Executor {
 public:
  Timeline(Executor& executor, Backend& backend);

  const ExecutorFacts& facts() const override { return executor_.facts(); }
  void launch(Program program, const Step& step) override;
  StepResult collect() override { return executor_.collect(); }
  void allow_replay(bool allowed) override { executor_.allow_replay(allowed); }
  void copy_page(int from, int to) override;
  void copy_slot(int from, int to) override;
  void load_adapter(int slot, const Adapter& adapter) override { executor_.load_adapter(slot, adapter); }

  // Nothing is timed outside these two calls, and no step may be outstanding at either.
  void start();
  // Puts every step and copy into `row`, and returns a table of totals for people.
  std::string finish(Json& row);

 private:
  struct Entry {
    std::string kind;
    int rows = 0;
    int sequences = 0;
    bool recorded = false;
    bool replayed = false;
    double host_seconds = 0;  // to launch it
  };

  template <class Work>
  void add(Entry entry, const Work& work);
  void mark_time();
  int64_t recorded_steps() const { return device_clock_ != nullptr ? device_clock_->recorded_steps() : 0; }

  Executor& executor_;
  Backend& backend_;
  DeviceClock* device_clock_;  // null where the host does the work
  bool started_ = false;
  std::vector<Entry> entries_;
  std::vector<double> host_marks_;
};

}  // namespace lockstep
