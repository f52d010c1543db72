#include "cli/engine_flags.h"

#include "base/files.h"
#include "cli/shared_flags.h"
#include "session/session.h"

namespace lockstep {

void add_engine_flags(Flags& flags, EngineOptions& engine, LoadOptions& load) {
  flags.heading("Scheduling; none of these changes a result");
  flags.choice("--speculation", engine.speculation,
               {{"auto", Speculation::kAuto},
                {"off", Speculation::kOff},
                {"ngram", Speculation::kNgram},
                {"mtp", Speculation::kMtp}},
               "Where draft tokens come from");
  flags.option("--draft-length", engine.draft_length, "Draft tokens per step (default: adapts)")
      .range(0, kMaxTentative);
  flags.option("--step-rows", load.step_rows, "Most tokens in a step (default: suits the device)").range(0, 65536);
  flags.bytes("--host-cache", load.host_cache_bytes, "Host memory for prefixes that leave the GPU, such as 8GB");
  flags.toggle("--no-prefix-cache", engine.prefix_cache, "Keep nothing of a request once it has ended", false);
  flags.toggle("--no-graphs", engine.replay_graphs, "Launch each GPU kernel by itself", false);
  flags.heading();
}

void add_session_flags(Flags& flags, SessionOptions& options) {
  add_model_flags(flags, options);
  add_engine_flags(flags, options.engine, options.load);
  const auto read_template = [&options](const std::string& path) {
    options.chat_template = read_text_file(path);
    if (options.chat_template.empty()) fail<UsageError>("{} is empty", path);
  };
  flags.custom("--chat-template", "FILE", read_template, "A Jinja template to use in place of the model's");
}

void SamplingFlags::declare(Flags& flags) {
  flags.heading("Sampling");
  flags.option("--temperature", temperature, "0 always takes the likeliest token").range(0);
  flags.option("--top-k", top_k, "Draw from the N likeliest tokens; 0 keeps all").range(0);
  flags.option("--top-p", top_p, "Draw from the likeliest tokens that together have this probability").range(0, 1);
  flags.option("--min-p", min_p, "Leave out tokens below this share of the likeliest one's probability").range(0, 1);
  flags.option("--repetition-penalty", repetition_penalty, "Above 1 discourages tokens seen before").range(0.01, 100);
  flags.option("--frequency-penalty", frequency_penalty, "Subtracted for each use in the reply").range(-100, 100);
  flags.option("--presence-penalty", presence_penalty, "Subtracted once a token is in the reply").range(-100, 100);
  flags.heading();
}

void SamplingFlags::apply(SamplingSettings& settings) const {
  settings.temperature = temperature.value_or(settings.temperature);
  settings.top_k = top_k.value_or(settings.top_k);
  settings.top_p = top_p.value_or(settings.top_p);
  settings.min_p = min_p.value_or(settings.min_p);
  settings.repetition_penalty = repetition_penalty.value_or(settings.repetition_penalty);
  settings.frequency_penalty = frequency_penalty.value_or(settings.frequency_penalty);
  settings.presence_penalty = presence_penalty.value_or(settings.presence_penalty);
}

}  // namespace lockstep
