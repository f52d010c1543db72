#include "model/pipeline/stage_plans.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "model/programs.h"

namespace lockstep {
namespace {

// Of an empty stage, as far as that is known before its layers are.
int64_t room_on(const StageDevice& device, const CacheShape& shape, const LoadOptions& options) {
  int64_t free = device.backend->free_bytes();
  if (options.memory_limit > 0) free = std::min(free, options.memory_limit);
  free /= device.sharers;
  const int64_t workspace = device.backend->workspace_bytes(shape, device.backend->info().preferred_step_rows);
  return std::max({free - workspace, free / 16, int64_t{1}});
}

// The bytes that some layers cannot do without, and those that they take with their part of a cache that fills the
// rest.
struct Demand {
  double least = 0;
  double wanted = 0;
};

std::vector<Demand> demands_of(std::span<const MemoryPlan> units, std::span<const int64_t> rooms,
                               const LoadOptions& options) {
  constexpr int kUsualPages = 64;  // for each slot
  const auto usual_cache = [](const MemoryPlan& unit) {
    return static_cast<double>(kUsualPages * unit.page_bytes + unit.slot_bytes);
  };
  auto spare = static_cast<double>(std::reduce(rooms.begin(), rooms.end()));
  double all_usual_cache = 1;
  std::vector<Demand> demands;
  for (const MemoryPlan& unit : units) {
    const int64_t cache =
        ceil_div(options.context, kPageTokens) * unit.page_bytes + std::max(options.max_sequences, 1) * unit.slot_bytes;
    demands.push_back({static_cast<double>(unit.weight_bytes + unit.adapter_bytes + cache)});
    spare -= demands.back().least;
    all_usual_cache += usual_cache(unit);
  }
  for (size_t index = 0; index < units.size(); ++index) {
    demands[index].wanted = demands[index].least + std::max(spare, 0.0) * usual_cache(units[index]) / all_usual_cache;
  }
  return demands;
}

// Gives each device a run of one or more items, such that the largest share of a device's room is the least, and among
// those the shares are the most even. Returns where each run ends.
std::vector<int> divide(std::span<const Demand> items, std::span<const int64_t> rooms) {
  constexpr double kOverflow = 1e6;  // puts a run that does not fit behind any that does
  struct Division {
    std::pair<double, double> cost{std::numeric_limits<double>::infinity(), 0};
    std::vector<int> ends;
  };
  std::vector<Division> best(items.size() + 1);  // of so many items among the devices so far
  best[0].cost = {0, 0};
  for (const int64_t room : rooms) {
    for (int end = static_cast<int>(items.size()); end >= 0; --end) {
      Division chosen;
      Demand run;
      for (int first = end - 1; first >= 0; --first) {
        run.least += items[first].least / static_cast<double>(room);
        run.wanted += items[first].wanted / static_cast<double>(room);
        const double share = run.least > 1 ? kOverflow * run.least : run.wanted;
        const auto [largest, squares] = best[first].cost;
        const std::pair cost(std::max(largest, share), squares + share * share);
        if (cost < chosen.cost) chosen = {cost, best[first].ends};
      }
      chosen.ends.push_back(end);
      best[end] = std::move(chosen);
    }
  }
  return best.back().ends;
}

class StagePlanner {
 public:
  StagePlanner(const Model& model, std::span<const StageDevice> devices, const LoadOptions& options)
      : model_(model), devices_(devices), options_(options) {}

  // Each round settles what the next one sizes its own choice by.
  std::vector<MemoryPlan> plan() {
    choose_stages();
    plan_each();
    options_.step_rows = least([](const MemoryPlan& plan) { return plan.step_rows; });
    plan_each();
    options_.slots = least([](const MemoryPlan& plan) { return plan.capacity.slots; });
    plan_each();
    CacheCapacity capacity{least([](const MemoryPlan& plan) { return plan.capacity.pages; }), options_.slots};
    size_host_tier(capacity);
    const int context = least([](const MemoryPlan& plan) { return plan.context; });
    const int sequences = least([](const MemoryPlan& plan) { return plan.max_sequences; });
    for (MemoryPlan& plan : plans_) {
      plan.capacity = capacity;
      plan.context = context;
      plan.max_sequences = sequences;
    }
    return plans_;
  }

 private:
  void choose_stages() {
    const std::vector<Stage> units = indivisible_stages(model_.description);
    if (units.size() < devices_.size()) {
      fail<UsageError>("{} cannot be split over {} devices: its layers make at most {} stage{}", model_.name,
                       devices_.size(), units.size(), units.size() == 1 ? "" : "s");
    }
    const Capabilities& first = *devices_.front().backend;
    const CacheShape shape = measure_stage(model_, first, options_, {}).shape;
    std::vector<MemoryPlan> measured;
    measured.reserve(units.size());
    for (const Stage unit : units) measured.push_back(measure_stage(model_, first, options_, unit));
    std::vector<int64_t> rooms;
    for (const StageDevice& device : devices_) rooms.push_back(room_on(device, shape, options_));
    int first_layer = 0;
    for (const int end : divide(demands_of(measured, rooms, options_), rooms)) {
      const int end_layer = units[end - 1].end_layer;
      plans_.push_back({.stage = {std::exchange(first_layer, end_layer), end_layer}});
    }
  }

  void plan_each() {
    const auto stages = static_cast<int>(devices_.size());
    LoadOptions own = options_;
    own.host_cache_bytes /= stages;
    for (int index = 0; index < stages; ++index) {
      MemoryPlan& plan = plans_[index];
      try {
        plan = plan_memory(model_, *devices_[index].backend, own, {plan.stage, stages, devices_[index].sharers});
      } catch (const DoesNotFit& refusal) {
        throw DoesNotFit(fmt::format("stage {} of {}: {}", index + 1, stages, refusal.what()), refusal.smallest);
      }
    }
  }

  // A stage without pages or without slots has no say in their number.
  template <class Value>
  int least(const Value& value_of) const {
    int found = 0;
    for (const MemoryPlan& plan : plans_) {
      if (const int value = value_of(plan); value > 0 && (found == 0 || value < found)) found = value;
    }
    return found;
  }

  // Its pages and slots are in the proportion of those on the devices.
  void size_host_tier(CacheCapacity& capacity) const {
    if (!devices_.front().backend->info().has_own_memory) return;
    constexpr int64_t kMost = 1 << 22;
    MemoryPlan total = total_plan(model_, plans_);
    total.capacity = capacity;
    int64_t bytes = options_.host_cache_bytes;
    if (total.slot_bytes > 0) {
      const double slots = capacity.slots * static_cast<double>(bytes) / static_cast<double>(total.cache_bytes());
      capacity.host_slots =
          static_cast<int>(std::min({static_cast<int64_t>(slots) + 1, bytes / total.slot_bytes, kMost}));
      bytes -= capacity.host_slots * total.slot_bytes;
    }
    if (total.page_bytes > 0) capacity.host_pages = static_cast<int>(std::min(bytes / total.page_bytes, kMost));
  }

  const Model& model_;
  std::span<const StageDevice> devices_;
  LoadOptions options_;
  std::vector<MemoryPlan> plans_;
};

}  // namespace

std::vector<Stage> indivisible_stages(const ModelDescription& description) {
  const std::set<int> bound = make_blueprint(description, true).bound_layers;
  std::vector<Stage> stages(1);
  for (int layer = 1; layer < description.layers; ++layer) {
    if (bound.contains(layer)) continue;
    stages.back().end_layer = layer;
    stages.push_back({layer});
  }
  return stages;
}

std::vector<MemoryPlan> plan_stages(const Model& model, std::span<const StageDevice> devices,
                                    const LoadOptions& options) {
  if (devices.size() == 1) return {plan_memory(model, *devices.front().backend, options)};
  return StagePlanner(model, devices, options).plan();
}

MemoryPlan total_plan(const Model& model, std::span<const MemoryPlan> stages) {
  MemoryPlan total = stages.back();
  total.stage = {};
  total.shape = make_blueprint(model.description, total.draft_head).cache;
  total.shape.kv_type = stages.back().shape.kv_type;
  for (const MemoryPlan& plan : stages.first(stages.size() - 1)) {
    for (const auto bytes :
         {&MemoryPlan::weight_bytes, &MemoryPlan::adapter_bytes, &MemoryPlan::working_bytes, &MemoryPlan::page_bytes,
          &MemoryPlan::slot_bytes, &MemoryPlan::twin_bytes, &MemoryPlan::free_bytes}) {
      total.*bytes += plan.*bytes;
    }
    if (plan.resident_experts > 0 && (total.resident_experts == 0 || plan.resident_experts < total.resident_experts)) {
      total.resident_experts = plan.resident_experts;
    }
    total.experts_from_disk |= plan.experts_from_disk;
  }
  return total;
}

}  // namespace lockstep
