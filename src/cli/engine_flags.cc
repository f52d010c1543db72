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

void add_sampling_flags(Flags& flags, SamplingOverrides& sampling) {
  flags.heading("Sampling");
  const auto add = [&](const SamplingOption& option, auto& value) {
    std::string name = std::string("--") + option.name;
    std::ranges::replace(name, '_', '-');
    flags.option(name, value, option.help).range(option.lowest, option.highest);
  };
  for_each_sampling_option(add, sampling);
  flags.heading();
}

}  // namespace lockstep
