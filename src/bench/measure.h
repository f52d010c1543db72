#pragma once

#include <optional>
#include <vector>

#include "engine/engine_options.h"
#include "engine/request.h"
#include "session/loaded_model.h"

namespace lockstep {

struct BenchSettings {
  EngineOptions engine;
  SamplingSettings sampling{.temperature = 0};
  std::vector<TokenId> prompt;  // for decoding, in place of random tokens
  int repetitions = 3;
  bool profile = false;
};

struct Profile {
  int steps = 0;
  std::vector<OperationTime> operations;
};

struct PrefillResult {
  int tokens = 0;
  double seconds = 0;  // from submitting the prompt to its first token
  Profile profile;
};

struct DecodeResult {
  int sequences = 0;
  int depth = 0;
  double tokens_per_second = 0;  // of all sequences together, without speculation
  int64_t step_bytes = 0;
  Profile profile;
  ExpertTraffic fetched;  // over fetch_steps, where experts lie in host memory
  int fetch_steps = 0;

  struct Speculated {
    double tokens_per_second = 0;
    int64_t drafted = 0;
    int64_t accepted = 0;
  };
  std::optional<Speculated> speculated;
};

struct VerifyStepResult {
  int depth = 0;
  double plain_seconds = 0;
  double verify_seconds = 0;
};

struct SecondTurnResult {
  int tokens = 0;
  int cached_tokens = 0;
  double cold_seconds = 0;
  double warm_seconds = 0;
};

// Tokens beyond a measurement's nominal length that its sequences may reach.
inline constexpr int kBenchSlack = 256;
inline constexpr int kVerifyStepTokens = 4;

// Each runs requests through the scheduler, sampling included, and gives medians after a warm-up. One that does not
// fit the cache is an Error.
PrefillResult measure_prefill(const LoadedModel& loaded, const BenchSettings& settings, int tokens);
DecodeResult measure_decode(const LoadedModel& loaded, const BenchSettings& settings, int sequences, int depth,
                            int tokens);
// Alternates steps of one token and of kVerifyStepTokens, each waited for.
VerifyStepResult measure_verify_step(const LoadedModel& loaded, const BenchSettings& settings, int depth);
// A first turn of `tokens`, a short unrelated chat, then a second turn that replays the first without its reply's
// opening, as chat templates do.
SecondTurnResult measure_second_turn(const LoadedModel& loaded, const BenchSettings& settings, int tokens);

}  // namespace lockstep
