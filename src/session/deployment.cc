#include "session/deployment.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "backend/device_tensors.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/strings.h"
#include "base/units.h"
#include "model/pipeline/pipeline_executor.h"
#include "model/pipeline/stage_plans.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

class Deployer {
 public:
  Deployer(const Model& model, BackendOptions options, const LoadOptions& load, const Machine& machine)
      : model_(model), options_(std::move(options)), load_(load), machine_(machine) {}

  Deployment deploy() {
    const auto named = static_cast<int>(options_.gpus.size());
    if (named > 0 && options_.stages > 0 && options_.stages != named) {
      fail<UsageError>("the pipeline parallel size is {}, but the device names {} GPUs", options_.stages, named);
    }
    const int stages = std::max({named, options_.stages, 1});
    if (stages > 1 && options_.threads == 0) options_.threads = std::max(1, available_cores() / stages);
    add_first();
    const bool is_free_to_spread = options_.stages == 0 && !options_.gpu && load_.memory_limit == 0;
    if (is_free_to_spread && is_on_gpus()) {
      spread();
    } else {
      add_others(stages);
      plan();
    }
    return std::move(deployment_);
  }

 private:
  bool is_on_gpus() const { return !deployment_.gpus.empty(); }
  int stages() const { return static_cast<int>(deployment_.backends.size()); }

  void add_first() {
    const Backend& first = *deployment_.backends.emplace_back(machine_.make(options_));
    if (!first.info().has_own_memory) {
      if (options_.device == Device::kAuto) options_.device = Device::kCpu;
      return;
    }
    const auto* device = dynamic_cast<const DeviceTensors*>(&first);
    deployment_.gpus.push_back(device != nullptr ? device->gpu() : options_.gpu.value_or(0));
  }

  // Those after the first, and then those before it.
  std::vector<int> other_gpus() const {
    std::vector<int> gpus = machine_.gpus();
    std::erase(gpus, deployment_.gpus.front());
    std::rotate(gpus.begin(), std::ranges::upper_bound(gpus, deployment_.gpus.front()), gpus.end());
    return gpus;
  }

  void add_gpu(int gpu) {
    BackendOptions options = options_;
    options.device = Device::kCuda;
    options.gpu = gpu;
    std::unique_ptr<Backend> backend = machine_.make(options);
    const BackendInfo first = deployment_.backends.front()->info();
    if (const BackendInfo other = backend->info(); other.numerics != first.numerics) {
      fail<UsageError>("cuda:{} ({}) and cuda:{} ({}) round differently ({} and {}), so they cannot share a model",
                       deployment_.gpus.front(), first.hardware, gpu, other.hardware, first.numerics, other.numerics);
    }
    deployment_.backends.push_back(std::move(backend));
    deployment_.gpus.push_back(gpu);
  }

  void add_others(int wanted) {
    if (!is_on_gpus()) {
      while (stages() < wanted) deployment_.backends.push_back(machine_.make(options_));
    } else if (wanted > 1) {
      const std::vector<int>& named = options_.gpus;
      const std::vector<int> others = named.empty() ? other_gpus() : std::vector(named.begin() + 1, named.end());
      if (std::ssize(others) + 1 < wanted) {
        fail<UsageError>("the pipeline parallel size is {}, but the number of usable GPUs is {}", wanted,
                         others.size() + 1);
      }
      while (stages() < wanted) add_gpu(others[stages() - 1]);
    }
  }

  void plan() {
    std::vector<StageDevice> devices;
    const std::vector<int>& gpus = deployment_.gpus;
    for (int index = 0; index < stages(); ++index) {
      const auto sharers = is_on_gpus() ? static_cast<int>(std::ranges::count(gpus, gpus[index])) : stages();
      devices.push_back({deployment_.backends[index].get(), sharers});
    }
    deployment_.stages = plan_stages(model_, devices, load_);
  }

  // Takes the fewest GPUs that hold all the weights. If none do, it takes the fewest that can run the model with some
  // experts in host memory.
  void spread() {
    const size_t most_stages = indivisible_stages(model_.description).size();
    std::vector<MemoryPlan> offloading;
    std::exception_ptr refusal;
    const auto holds_model = [&] {
      try {
        plan();
      } catch (const DoesNotFit&) {
        refusal = std::current_exception();
        return false;
      }
      if (total_plan(model_, deployment_.stages).resident_experts == 0) return true;
      if (offloading.empty()) offloading = deployment_.stages;
      return false;
    };
    if (holds_model()) return;
    for (const int gpu : other_gpus()) {
      if (deployment_.backends.size() == most_stages) break;
      try {
        add_gpu(gpu);
      } catch (const Error& unusable) {
        log_info("leaving out cuda:{}: {}", gpu, unusable.what());
        continue;
      }
      if (holds_model()) return;
    }
    if (offloading.empty()) std::rethrow_exception(refusal);
    deployment_.backends.resize(offloading.size());
    deployment_.gpus.resize(offloading.size());
    deployment_.stages = std::move(offloading);
  }

  const Model& model_;
  BackendOptions options_;
  const LoadOptions& load_;
  const Machine& machine_;
  Deployment deployment_;
};

}  // namespace

std::string Deployment::hardware() const {
  std::vector<std::string> names;
  names.reserve(backends.size());
  for (const auto& backend : backends) names.push_back(backend->info().hardware);
  if (!is_split()) return names.front();
  if (gpus.empty() || std::ranges::count(gpus, gpus.front()) == std::ssize(gpus)) {
    return fmt::format("{} in {} stages", names.front(), names.size());
  }
  return join(names, " + ");
}

std::vector<std::string> Deployment::describe_stages(const Model& model) const {
  std::vector<std::string> lines;
  for (size_t index = 0; is_split() && index < stages.size(); ++index) {
    const MemoryPlan& plan = stages[index];
    const int last = std::min(plan.stage.end_layer, model.description.layers) - 1;
    lines.push_back(fmt::format("{} has {}: weights {}, cache {}, working memory {}; {} was free",
                                gpus.empty() ? fmt::format("stage {}", index + 1) : fmt::format("cuda:{}", gpus[index]),
                                last > plan.stage.first_layer
                                    ? fmt::format("layers {} to {}", plan.stage.first_layer, last)
                                    : fmt::format("layer {}", last),
                                format_bytes(plan.weight_bytes), format_bytes(plan.cache_bytes()),
                                format_bytes(plan.working_bytes), format_bytes(plan.free_bytes)));
  }
  return lines;
}

std::unique_ptr<ModelExecutor> Deployment::load(const Model& model, int micro_batch_rows) const {
  std::vector<std::unique_ptr<StageExecutor>> loaded;
  for (size_t index = 0; index < stages.size(); ++index) {
    loaded.push_back(load_executor(model, *backends[index], stages[index]));
  }
  if (!is_split()) return std::move(loaded.front());
  return join_stages(std::move(loaded), micro_batch_rows);
}

Deployment deploy(const Model& model, const BackendOptions& backend, const LoadOptions& load, const Machine& machine) {
  if (load.context > model.description.trained_context) {
    log_warning("--context {} is beyond the {} tokens that {} was trained for", load.context,
                model.description.trained_context, model.name);
  }
  return Deployer(model, backend, load, machine).deploy();
}

Deployment deploy_fitting_tower(Model& model, const BackendOptions& backend, const LoadOptions& load,
                                const Machine& machine) {
  constexpr int kLeastContext = 8192;
  if (model.tower == nullptr || !model.tower->options.mmproj.empty()) return deploy(model, backend, load, machine);
  std::string cause;
  try {
    Deployment deployment = deploy(model, backend, load, machine);
    const int context = deployment.stages.front().context;
    if (load.context > 0 || context >= std::min(kLeastContext, model.description.trained_context)) return deployment;
    cause = fmt::format("would leave a context of {} tokens; ask for that with --context, or lower --max-image-tokens",
                        context);
  } catch (const DoesNotFit&) {
    cause = "does not fit the memory; lower --context or --max-image-tokens";
  } catch (const Error& refusal) {
    cause = fmt::format("cannot run: {}", refusal.what());
  }
  model.tower = nullptr;
  model.tower_obstacle = fmt::format("{} takes no images: its vision tower {}", model.name, cause);
  Deployment deployment = deploy(model, backend, load, machine);
  log_warning("{}", model.tower_obstacle);
  return deployment;
}

}  // namespace lockstep
