#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "backend/factory/factory.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "model/adapters/targets.h"
#include "model/pipeline/stage_plans.h"
#include "model/vision/tower.h"
#include "session/fingerprint.h"
#include "session/loaded_model.h"
#include "verify/verifier.h"

namespace lockstep {
namespace {

// Past the ends of attention's segments and of a full step, where a GPU gets there quickly.
constexpr int kLongestPromptOnGpu = 4500;
constexpr int kSequencesOnGpu = 64;
constexpr int64_t kHostTierBytes = int64_t{1} << 30;
// So few that a split model cuts even short steps.
constexpr int kMicroBatchRows = 16;
constexpr int kMostStages = 8;
// Of random adapters, which take turns in one slot fewer.
constexpr std::array kAdapterRanks = {17, 8, 1};

const char* verdict_name(Verdict verdict) {
  constexpr std::array kNames{"ok", "DIFFERS", "DID NOT OCCUR", "n/a"};
  return kNames.at(static_cast<size_t>(verdict));
}

// Options of the back end that must not change a bit.
std::vector<std::pair<std::string, BackendOptions>> backend_variants(const std::string& backend, BackendOptions base) {
  std::vector<std::pair<std::string, BackendOptions>> variants;
  if (backend == "cuda") {
    for (const int sms : {66, 114})
      variants.emplace_back(fmt::format("grids for {} SMs", sms), base).second.planned_sms = sms;
    return variants;
  }
  const int threads = base.threads == 1 ? 2 : 1;
  variants.emplace_back(threads == 1 ? "1 thread" : "2 threads", base).second.threads = threads;
  if (backend == "cpu") {
    variants.emplace_back("AVX2 kernels", base).second.instruction_set = InstructionSet::kAvx2;
    variants.emplace_back("portable kernels", base).second.instruction_set = InstructionSet::kPortable;
  }
  return variants;
}

class Verify : public Command {
 public:
  void declare(Flags& flags) override {
    add_model_flags(flags, options_);
    flags.option("--sequences", sequences_, "Requests at once under load (default: 64 on a GPU, else 8)").range(2, 256);
    flags.option("--longest-prompt", longest_prompt_, "In tokens (default: 4500 on a GPU, else 200)")
        .range(kShortestVerifiedPrompt, 1 << 20);
    flags.option("-n,--tokens", checks_.reply_tokens, "Tokens in each reply").range(kShortestVerifiedReply, 1 << 16);
    flags.option("--seed", checks_.seed, "Another seed gives other requests");
    flags.toggle("--one-load", reload_, "Leave out the conditions that load the model again", false);
    add_json_flag(flags, json_);
  }

  int run() override {
    Model model = find_model(options_);
    fit_options(model);
    Verifier verifier(checks_, [this](const ConditionResult& result) { record(result); });
    auto loaded = std::make_unique<LoadedModel>(model, options_.backend, options_.load);
    model.tower = loaded->model.tower;  // which may not have fitted
    const BackendInfo backend = loaded->backend->info();
    const std::string fingerprint = lockstep::fingerprint(loaded->hash, model);
    show_row("condition", "result", "positions", "evidence");
    std::function<int64_t()> replayed_steps;
    if (backend.name == "cuda") replayed_steps = [&] { return loaded->backend->replayed_steps(); };
    verifier.check_all(*loaded->executor, replayed_steps);
    if (loaded->model.tower) verifier.check_images(*loaded->executor, loaded->model.tower->shape);
    verifier.check_weights(*loaded->executor, *loaded->weights, model);
    const auto stages = static_cast<int>(loaded->deployment.stages.size());
    const std::vector<int> gpus = loaded->deployment.gpus;
    loaded.reset();
    options_.load.host_cache_bytes = 0;
    options_.load.enable_lora = false;
    if (reload_) {
      check_variants(verifier, model, backend.name);
      check_splits(verifier, model, stages, gpus);
    }
    return conclude(fingerprint, verifier.digest());
  }

 private:
  void fit_options(const Model& model) {
    const Device device = options_.backend.device;
    const bool gpu = device == Device::kCuda || (device == Device::kAuto && cuda_obstacle().empty());
    LoadOptions& load = options_.load;
    const int beyond_prompt = checks_.reply_tokens + kVerifyContextSlack;
    const int room = (load.context > 0 ? load.context : model.description.trained_context) - beyond_prompt;
    const int usual = gpu ? kLongestPromptOnGpu : checks_.longest_prompt;
    checks_.longest_prompt = longest_prompt_.value_or(std::clamp(room, kShortestVerifiedPrompt, usual));
    checks_.sequences = sequences_.value_or(gpu ? kSequencesOnGpu : checks_.sequences);
    if (load.context == 0) load.context = checks_.longest_prompt + beyond_prompt;
    if (load.max_sequences == 0) load.max_sequences = checks_.sequences;
    load.draft_head = true;
    load.micro_batch_rows = kMicroBatchRows;
    load.host_cache_bytes = kHostTierBytes;
    for (const int rank : kAdapterRanks) checks_.adapters.push_back(random_adapter(model, rank, checks_.seed + rank));
    load.enable_lora = true;
    load.max_loras = length(kAdapterRanks) - 1;
    load.max_lora_rank = std::ranges::max(kAdapterRanks);
  }

  void check_variants(Verifier& verifier, const Model& model, const std::string& backend) {
    for (const auto& [name, variant] : backend_variants(backend, with_activations_for(model, options_.backend))) {
      try {
        make_backend(variant);
      } catch (const Error& unsupported) {
        record({.name = name, .verdict = Verdict::kNotApplicable, .evidence = unsupported.what()});
        continue;
      }
      set_log_level(LogLevel::kWarning);
      const LoadedModel other(model, variant, options_.load);
      set_log_level(LogLevel::kInfo);
      verifier.check_variant(*other.executor, name, "loaded again on " + other.deployment.hardware(),
                             variant.instruction_set == InstructionSet::kPortable);
    }
  }

  // A model on one device is split over logical ones there, and a split one is put on the first of its devices.
  void check_splits(Verifier& verifier, const Model& model, int loaded_stages, const std::vector<int>& gpus) {
    const int most = std::min(kMostStages, length(indivisible_stages(model.description)));
    if (most == 1) {
      return record({.name = "2 stages", .verdict = Verdict::kNotApplicable, .evidence = "the layers cannot be split"});
    }
    for (const int stages : loaded_stages > 1 ? std::set{1} : std::set{2, most}) {
      const std::string name = stages == 1 ? "1 stage" : fmt::format("{} stages", stages);
      BackendOptions variant = options_.backend;
      variant.stages = stages;
      variant.gpus.assign(gpus.empty() ? 0 : stages, gpus.empty() ? 0 : gpus.front());
      set_log_level(LogLevel::kWarning);
      try {
        const LoadedModel other(model, variant, options_.load);
        verifier.check_split(*other.executor, name);
      } catch (const DoesNotFit&) {
        record({.name = name, .verdict = Verdict::kNotApplicable, .evidence = "one device lacks the memory"});
      }
      set_log_level(LogLevel::kInfo);
    }
  }

  void show_row(std::string_view name, std::string_view verdict, std::string_view positions,
                std::string_view evidence) const {
    if (!json_) write_stdout(fmt::format("{:<20} {:<13} {:>9}  {}\n", name, verdict, positions, evidence));
  }

  void record(const ConditionResult& result) {
    results_.push_back(result);
    show_row(result.name, verdict_name(result.verdict), std::to_string(result.positions), result.evidence);
    if (!json_ && !result.difference.empty()) write_stdout("  first at " + result.difference + "\n");
  }

  int conclude(const std::string& fingerprint, const std::string& digest) const {
    const auto failure = std::find_if(results_.begin(), results_.end(), [](const auto& row) { return row.failed(); });
    const bool passed = failure == results_.end();
    if (json_) {
      Json report{{"passed", passed}, {"fingerprint", fingerprint}, {"digest", digest}};
      for (const ConditionResult& result : results_) {
        report["conditions"].push_back({{"name", result.name},
                                        {"result", verdict_name(result.verdict)},
                                        {"positions", result.positions},
                                        {"evidence", result.evidence},
                                        {"difference", result.difference}});
      }
      write_stdout(dump_json(report) + "\n");
    } else {
      write_stdout(fmt::format("\nfingerprint {}, digest of the logits {}\n{}\n", fingerprint, digest,
                               passed ? "PASSED: the same bits under every condition" : "FAILED"));
    }
    if (passed) return 0;
    fail("{}: {}", failure->name,
         failure->difference.empty() ? "the condition did not occur (" + failure->evidence + ")" : failure->difference);
  }

  SessionOptions options_;
  VerifyOptions checks_;
  std::optional<int> sequences_;
  std::optional<int> longest_prompt_;
  bool reload_ = true;
  bool json_ = false;
  std::vector<ConditionResult> results_;
};

const RegisterCommand<Verify> kRegistration("verify", "Try to make this model give different bits on this machine",
                                            {"lockstep verify model.gguf",
                                             "lockstep verify bench/configs/Qwen3.5-9B.json --format nvfp4"});

}  // namespace
}  // namespace lockstep
