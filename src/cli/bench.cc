#include <algorithm>
#include <optional>
#include <utility>

#include "backend/factory/factory.h"
#include "base/files.h"
#include "base/log.h"
#include "bench/kernel_bench.h"
#include "bench/model_bench.h"
#include "bench/step_timer.h"
#include "bench/workloads.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "engine/clock.h"
#include "model/adapters/targets.h"

namespace lockstep {
namespace {

constexpr int kMostTokens = 1 << 22;
constexpr int kMostSequences = 1024;
constexpr int kUsualTokens = 128;

int largest(const std::vector<int>& values) {
  return values.empty() ? 0 : *std::max_element(values.begin(), values.end());
}

class Bench : public Command {
 public:
  Bench() { options_.engine.speculation = Speculation::kOff; }

  void declare(Flags& flags) override {
    add_model_flags(flags, options_).is_required = false;
    flags.option("-p,--prefill", prefills_, "Prompt lengths to time; 0 for none (default: 512)").range(0, kMostTokens);
    flags.option("-n,--tokens", asked_tokens_, "Tokens to decode in each sequence; 0 for none (default: 128)")
        .range(0, kMostTokens);
    flags.option("-d,--depth", depths_, "Tokens of context before decoding (default: 0)").range(0, kMostTokens);
    flags.option("-b,--batch", batches_, "Sequences that decode together (default: 1)").range(1, kMostSequences);
    flags.option("-r,--repetitions", settings_.repetitions, "Runs that each median is taken over").range(1, 1000);
    flags.option("--ids", settings_.prompt, "Decode after this prompt and not after random tokens").range(0);
    flags.toggle("--verify-step", verify_step_, "Time a step that checks three drafts against a plain one");
    flags.option("--wide-step", wide_steps_, "Time steps of this many tokens against steps of one")
        .range(2, kMostSequences);
    flags.option("--second-turn", conversations_, "Time the second turn of conversations this long")
        .range(1, kMostTokens);
    flags.option("--image", images_, "Time the vision tower on square images of this side").range(1, 1 << 14);
    flags.option("--adapters", adapters_, "Time prefill and decode again over this many random LoRA adapters")
        .range(1, kMaxAdapterSlots);
    flags.option("--adapter-rank", adapter_rank_, "The rank of those adapters").range(1, kMaxAdapterRank);
    const auto add_workload = [this](const std::string& name) { workloads_.push_back(find_workload(name)); };
    flags
        .custom("-w,--workload", "NAME", add_workload, "Time a whole run, named or such as 64x512x256; may be repeated")
        .choices = workload_names();
    flags.option("--rate", rate_, "A workload's requests a second; 0 sends all at once").range(0);
    flags.toggle("--timeline", settings_.timeline, "Show the steps, cache copies and idle time of each workload");
    flags.toggle("--profile", settings_.profile, "Show where each kind of step spends its time");
    flags.toggle("--kernels", kernels_, "Time single operations at real shapes, with no MODEL");
    flags.option("--only", kernel_filter_.only, "With --kernels, those whose name contains this; may be repeated");
    add_json_flag(flags, json_);
    add_sampling_flags(flags, sampling_);
    add_option_flags(flags, options_, {option_group::kScheduling});
  }

  int run() override {
    if (kernels_) return run_kernels();
    if (options_.model.empty()) fail<UsageError>("MODEL or --kernels is required");
    if (!kernel_filter_.only.empty()) fail<UsageError>("--only needs --kernels");
    if (workloads_.empty() && (settings_.timeline || rate_)) fail<UsageError>("--timeline and --rate need --workload");
    fill_in_defaults();
    const double start = steady_seconds();
    const LoadedModel loaded(find_model(options_), options_.backend, options_.load);
    if (loaded.deployment.is_split() && (settings_.profile || settings_.timeline)) {
      fail<UsageError>("--profile and --timeline follow one device, and this model is split; use --layers on one");
    }
    ModelBench bench(loaded, settings_, steady_seconds() - start);
    for (int seed = 0; seed < adapters_; ++seed) {
      settings_.adapters.push_back(random_adapter(loaded.model, adapter_rank_, seed));
    }
    show(bench.heading());

    for (const int prompt : prefills_) {
      if (prompt > 0) attempt([&] { return bench.prefill(prompt); });
    }
    for (const int depth : depths_) {
      for (const int batch : batches_) {
        if (tokens_ > 0) attempt([&] { return bench.decode(batch, depth, tokens_); });
      }
      if (verify_step_) attempt([&] { return bench.verify_step(depth); });
      for (const int tokens : wide_steps_) {
        attempt([&] { return bench.wide_step(depth, tokens); });
      }
    }
    for (const int conversation : conversations_) {
      attempt([&] { return bench.second_turn(conversation); });
    }
    for (const int side : images_) {
      attempt([&] { return bench.image(side); });
    }
    for (const Workload& workload : workloads_) {
      attempt([&] { return bench.workload(workload); });
    }
    if (json_) write_stdout(bench.json());
    return failed_ ? 1 : 0;
  }

 private:
  int run_kernels() {
    if (!options_.model.empty()) fail<UsageError>("--kernels has shapes of its own and takes no MODEL");
    if (!options_.backend.gpus.empty()) fail<UsageError>("--kernels times one GPU; name it as cuda:N");
    const int bits = std::exchange(options_.backend.activation_bits, 16);
    if (bits == 8 || bits == 4) fail<UsageError>("--kernels times every kind of activations by itself");
    std::unique_ptr<Backend> backend = make_backend(options_.backend);
    const std::vector<KernelGroup> groups = kernel_groups(*backend, kernel_filter_);
    KernelBench bench(*backend);
    show(bench.heading());
    for (const KernelGroup& group : groups) {
      if (std::exchange(options_.backend.activation_bits, group.activation_bits) != group.activation_bits) {
        backend = make_backend(options_.backend);
      }
      attempt([&] { return bench.time(*backend, group, settings_.repetitions); });
    }
    if (json_) write_stdout(bench.json());
    return failed_ ? 1 : 0;
  }

  void fill_in_defaults() {
    // Beside workloads, only the rows that are asked for.
    const bool decodes = workloads_.empty() || !depths_.empty() || !batches_.empty() || !settings_.prompt.empty();
    tokens_ = asked_tokens_.value_or(decodes ? kUsualTokens : 0);
    if (!settings_.prompt.empty()) {
      if (!depths_.empty()) fail<UsageError>("--ids sets the depth, so it cannot be combined with --depth");
      depths_ = {static_cast<int>(settings_.prompt.size())};
    }
    if (prefills_.empty() && workloads_.empty()) prefills_ = {512};
    if (depths_.empty()) depths_ = {0};
    if (batches_.empty()) batches_ = {1};
    settings_.engine = options_.engine;
    sampling_.apply(settings_.sampling);
    sampling_.apply(settings_.workload_sampling);
    LoadOptions& load = options_.load;
    load.draft_head = uses_draft_head(settings_.engine.speculation);
    load.enable_lora = adapters_ > 0;
    load.max_loras = adapters_;
    load.max_lora_rank = adapter_rank_;
    int sequences = largest(batches_);
    int context = std::max({largest(prefills_), largest(depths_) + tokens_, largest(conversations_)});
    for (const int tokens : wide_steps_) {
      sequences = std::max(sequences, tokens);
      context = std::max(context, context_of_steps({.tokens = tokens}, largest(depths_), kTimedWideSteps));
    }
    for (Workload& workload : workloads_) {
      workload.rate = rate_.value_or(workload.rate);
      sequences = std::max(sequences, std::min(workload.requests, kMostSequences));
      context = std::max(context, workload.prompt_tokens + workload.reply_tokens);
    }
    if (load.max_sequences == 0) load.max_sequences = sequences;
    if (load.context == 0) load.context = context + kBenchSlack;
  }

  void show(const std::string& text) const {
    if (!json_) write_stdout(text);
  }

  // One row that does not fit should not cost the others their load.
  template <class Measurement>
  void attempt(const Measurement& measurement) {
    try {
      show(measurement());
    } catch (const Error& error) {
      log_error("{}", error.what());
      failed_ = true;
    }
  }

  SessionOptions options_;
  BenchSettings settings_;
  SamplingOverrides sampling_;
  std::vector<int> prefills_;
  std::vector<int> depths_;
  std::vector<int> batches_;
  std::vector<int> wide_steps_;
  std::vector<int> conversations_;
  std::vector<int> images_;
  std::vector<Workload> workloads_;
  std::optional<int> rate_;
  std::optional<int> asked_tokens_;
  int tokens_ = 0;
  int adapters_ = 0;
  int adapter_rank_ = kUsualAdapterRank;
  NameFilter kernel_filter_;
  bool kernels_ = false;
  bool verify_step_ = false;
  bool json_ = false;
  bool failed_ = false;
};

const RegisterCommand<Bench> kRegistration(
    "bench", "Measure speed beside the machine's read ceiling",
    {"lockstep bench model.gguf -p 512 -n 128", "lockstep bench model.gguf -p 0 -d 512,8192 -b 1,8,64 --profile",
     "lockstep bench bench/configs/Qwen3.5-9B.json --format nvfp4 -p 2048 -d 2048 --verify-step --second-turn 30000",
     "lockstep bench model.gguf -w saturated -w mixed --timeline", "lockstep bench --kernels --only nvfp4"});

}  // namespace
}  // namespace lockstep
