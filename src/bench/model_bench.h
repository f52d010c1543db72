#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/json.h"
#include "engine/engine_options.h"
#include "engine/request.h"
#include "session/loaded_model.h"

namespace lockstep {

class WorkloadBench;
struct Workload;

struct BenchSettings {
  EngineOptions engine;
  SamplingSettings sampling{.temperature = 0};
  SamplingSettings workload_sampling{.temperature = 1};
  std::vector<TokenId> prompt;  // for decoding, in place of random tokens
  int repetitions = 3;
  std::vector<std::shared_ptr<const Adapter>> adapters;  // prefill and decode are timed again with these, dealt in turn
  bool profile = false;
  bool timeline = false;
};

// Tokens beyond a measurement's nominal length that its sequences may reach.
inline constexpr int kBenchSlack = 256;
inline constexpr int kTimedWideSteps = 32;

// Times a model by running requests through the scheduler, sampling included. Each measurement takes medians after a
// warm-up, adds them to the JSON report and returns its lines for people. One that does not fit the cache is an Error.
class ModelBench {
 public:
  ModelBench(const LoadedModel& loaded, const BenchSettings& settings, double load_seconds);
  ModelBench(const ModelBench&) = delete;
  ModelBench& operator=(const ModelBench&) = delete;
  ~ModelBench();

  std::string heading() const;
  // From submitting a prompt to its first token.
  std::string prefill(int tokens);
  std::string decode(int sequences, int depth, int tokens);
  // Alternates steps of one token and of a token with three drafts, each waited for.
  std::string verify_step(int depth);
  // Steps of `tokens` against steps of one: first all in one sequence, then each in its own.
  std::string wide_step(int depth, int tokens);
  // A first turn of `tokens`, a short unrelated chat, then a second turn that replays the first without its reply's
  // opening, as chat templates do.
  std::string second_turn(int tokens);
  // The vision tower alone on a square image, from its resized pixels to its embeddings, both on the host.
  std::string image(int side);
  // A whole run of requests. Workloads share a cache, so no other measurement may come between two of them.
  std::string workload(const Workload& workload);
  // The top-level rates are those of the first prefill and the first decode row.
  std::string json() const { return dump_json(json_) + "\n"; }

 private:
  const LoadedModel& loaded_;
  const BenchSettings& settings_;
  double read_ceiling_;
  Json json_;
  std::unique_ptr<WorkloadBench> workloads_;
};

}  // namespace lockstep
