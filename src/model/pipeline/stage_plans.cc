#include "model/pipeline/stage_plans.h"

#include <algorithm>
#include <limits>

#include "model/programs.h"

namespace lockstep {
namespace {

// Of an empty stage, as far as that is known before its layers are.
int64_t room_on(const StageDevice& device, const CacheShape& shape, const LoadOptions& options) {
  int64_t free = device.backend->free_bytes() / device.sharers;
  if (options.memory_limit > 0) free = std::min(free, options.memory_limit);
  const int64_t workspace = device.backend->workspace_bytes(shape, device.backend->info().preferred_step_rows);
  return std::max({free - workspace, free / 16, int64_t{1}});
}

// Its weights, and the least cache that the options ask for.
int64_t least_bytes(const MemoryPlan& measured, const LoadOptions& options) {
  return measured.weight_bytes + measured.adapter_bytes + ceil_div(options.context, kPageTokens) * measured.page_bytes +
         std::max(options.max_sequences, 1) * measured.slot_bytes;
}

// Gives each device a run of one or more items, such that the largest share of a device's room is the least, and among
// those the shares are the most even. Returns where each run ends.
std::vector<int> divide(std::span<const int64_t> bytes, std::span<const int64_t> rooms) {
  struct Division {
    std::pair<double, double> cost{std::numeric_limits<double>::infinity(), 0};
    std::vector<int> ends;
  };
  std::vector<Division> best(bytes.size() + 1);  // of so many items among the devices so far
  best[0].cost = {0, 0};
  for (const int64_t room : rooms) {
    for (int end = static_cast<int>(bytes.size()); end >= 0; --end) {
      Division chosen;
      double share = 0;
      for (int first = end - 1; first >= 0; --first) {
        share += static_cast<double>(bytes[first]) / static_cast<double>(room);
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
    const int64_t host_cache_bytes = std::exchange(options_.host_cache_bytes, 0);
    plan_each();
    options_.step_rows = least([](const MemoryPlan& plan) { return plan.step_rows; });
    plan_each();
    options_.slots = least([](const MemoryPlan& plan) { return plan.capacity.slots; });
    plan_each();
    options_.host_cache_bytes = host_cache_bytes;
    plan_each();
    const CacheCapacity capacity{least([](const MemoryPlan& plan) { return plan.capacity.pages; }), options_.slots,
                                 least_host(&CacheCapacity::host_pages, &MemoryPlan::page_bytes),
                                 least_host(&CacheCapacity::host_slots, &MemoryPlan::slot_bytes)};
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
    std::vector<int64_t> bytes;
    bytes.reserve(units.size());
    for (const Stage unit : units) bytes.push_back(least_bytes(measure_stage(model_, first, options_, unit), options_));
    std::vector<int64_t> rooms;
    for (const StageDevice& device : devices_) rooms.push_back(room_on(device, shape, options_));
    int first_layer = 0;
    for (const int end : divide(bytes, rooms)) {
      const int end_layer = units[end - 1].end_layer;
      plans_.push_back({.stage = {std::exchange(first_layer, end_layer), end_layer}});
    }
  }

  // The host tier is shared out as the cache of the round before was.
  void plan_each() {
    const auto cache_bytes = [pages = least([](const MemoryPlan& plan) { return plan.capacity.pages; }),
                              slots = int64_t{options_.slots}](const MemoryPlan& plan) {
      return static_cast<double>(pages * plan.page_bytes + slots * plan.slot_bytes);
    };
    double all_cache_bytes = 1;
    for (const MemoryPlan& plan : plans_) all_cache_bytes += cache_bytes(plan);
    const auto stages = static_cast<int>(devices_.size());
    for (int index = 0; index < stages; ++index) {
      MemoryPlan& plan = plans_[index];
      LoadOptions own = options_;
      own.host_cache_bytes =
          static_cast<int64_t>(static_cast<double>(own.host_cache_bytes) * cache_bytes(plan) / all_cache_bytes);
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

  int least_host(int CacheCapacity::*count, int64_t MemoryPlan::*bytes) const {
    return std::max(0,
                    least([&](const MemoryPlan& plan) { return plan.*bytes > 0 ? plan.capacity.*count + 1 : 0; }) - 1);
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
