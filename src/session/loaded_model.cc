#include "session/loaded_model.h"

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "base/host_limits.h"
#include "base/log.h"
#include "base/parallel.h"
#include "engine/device_check.h"
#include "hub/hub.h"
#include "model/files/gguf.h"
#include "model/fingerprint.h"
#include "model/pipeline/stage_plans.h"
#include "model/updates/live_weights.h"
#include "model/vision/tower.h"
#include "session/download_checks.h"

namespace lockstep {
namespace {

MemoryPlan announce_plan(const Model& model, const Deployment& deployment) {
  MemoryPlan plan = total_plan(model, deployment.stages);
  log_info("{} ({}) on {}", model.name, model.format, deployment.hardware());
  log_info("{}", summarize(plan));
  for (const std::string& line : deployment.describe_stages(model)) log_info("{}", line);
  return plan;
}

Model open_with_draft_head(const std::string& path) {
  const std::string head = find_draft_head(path);
  return head.empty() ? open_model(path) : open_gguf_model(path, head);
}

}  // namespace

Model find_model(const ModelOptions& options) {
  const bool is_twin = !options.twin.format.empty();
  if (!is_twin && options.twin.layers > 0) {
    fail<UsageError>("--layers applies only to a config.json given with --format");
  }
  Model model = is_twin
                    ? open_twin(options.model, options.twin)
                    : open_with_draft_head(resolve_model(options.model, HubFiles::kAll, loader_checks(options.tower)));
  add_tower(model, options.tower, options.model);
  return model;
}

int64_t serving_host_cache_bytes() { return std::min(available_host_bytes() / 16, int64_t{4} << 30); }

LoadedModel::LoadedModel(Model opened, const BackendOptions& backend_options, const LoadOptions& load_options)
    : model(std::move(opened)),
      deployment(deploy_fitting_tower(model, with_activations_for(model, backend_options), load_options)),
      backend(deployment.backends.front().get()),
      plan(announce_plan(model, deployment)) {
  std::packaged_task<MatrixHashes(std::stop_token)> scan(
      [&](const std::stop_token& stop) { return scan_matrices(model, ScanFor::kLoad, backend_options.threads, stop); });
  std::future<MatrixHashes> hashes = scan.get_future();
  const std::jthread scanner(std::move(scan));
  executor = deployment.load(model, load_options.micro_batch_rows);
  // Loads the GPU's kernels, so that a fault of the card or its driver does not wait for the first request.
  if (backend->info().has_own_memory) run_one_token(*executor);
  weights = std::make_unique<LiveWeights>(model, hashes.get(), *executor, backend_options.threads);
  hash = model_hash(model, weights->hash(), load_options.kv_type, backend->info());
}

LoadedModel::~LoadedModel() = default;

EngineOptions LoadedModel::suit(EngineOptions options) const {
  options.overlap_steps = options.overlap_steps && (backend->info().is_asynchronous || deployment.is_split());
  // Where the host computes the steps, they need its cores.
  if (backend->info().is_asynchronous) options.mask_threads_per_request = std::max(1, available_cores() / 2);
  return options;
}

}  // namespace lockstep
