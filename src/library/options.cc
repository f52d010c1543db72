#include "library/options.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/field.h"
#include "base/json.h"
#include "base/strings.h"

namespace lockstep {
namespace {

template <class Value>
Value choose(std::string_view option, const std::string& given, std::vector<std::pair<std::string, Value>> choices) {
  std::vector<std::string> names;
  for (auto& [name, value] : choices) {
    if (name == given) return value;
    names.push_back(std::move(name));
  }
  fail<std::invalid_argument>("{} must be one of {}, not '{}'", option, join(names, ", "), given);
}

template <class Number>
Number within(std::string_view option, Number given, Number most = std::numeric_limits<Number>::max()) {
  if (given < 0 || given > most) fail<std::invalid_argument>("{} must be from 0 to {}, not {}", option, most, given);
  return given;
}

void refuse_unknown_options(const Field& object) {
  const std::vector<std::string> known = {"device",        "threads",        "context",     "max_sequences",
                                          "kv_cache_bits", "memory_limit",   "speculation", "prefix_cache",
                                          "chat_template", "activation_bits"};
  for (const auto& [name, value] : object.members()) {
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      fail("unknown option '{}'{}", name, did_you_mean(name, known));
    }
  }
}

}  // namespace

SessionOptions session_options(const std::string& model, const LlmOptions& options) {
  SessionOptions session;
  session.model = model;
  session.chat_template = options.chat_template;
  select_device(options.device, session.backend);
  session.backend.threads = within("threads", options.threads, 1024);
  session.backend.activation_bits =
      choose<int>("activation_bits", std::to_string(options.activation_bits), {{"16", 16}, {"8", 8}, {"4", 4}});
  session.load.context = within("context", options.context);
  session.load.max_sequences = within("max_sequences", options.max_sequences);
  session.load.memory_limit = within("memory_limit", options.memory_limit);
  session.load.kv_type = choose<KvType>("kv_cache_bits", std::to_string(options.kv_cache_bits),
                                        {{"16", KvType::k16Bit}, {"8", KvType::k8Bit}});
  session.load.host_cache_bytes = options.prefix_cache ? serving_host_cache_bytes() : 0;
  session.engine.prefix_cache = options.prefix_cache;
  session.engine.speculation = choose<Speculation>("speculation", options.speculation,
                                                   {{"auto", Speculation::kAuto},
                                                    {"off", Speculation::kOff},
                                                    {"ngram", Speculation::kNgram},
                                                    {"mtp", Speculation::kMtp}});
  return session;
}

LlmOptions parse_llm_options(std::string_view json) try {
  const Json parsed = parse_json(json, "the options");
  if (!parsed.is_object()) fail("the options must be a JSON object");
  const Field object(parsed);
  refuse_unknown_options(object);
  const LlmOptions usual;
  return {.device = object["device"].string_or(usual.device),
          .threads = object["threads"].count_or(usual.threads),
          .context = object["context"].count_or(usual.context),
          .max_sequences = object["max_sequences"].count_or(usual.max_sequences),
          .kv_cache_bits = object["kv_cache_bits"].count_or(usual.kv_cache_bits),
          .memory_limit = object["memory_limit"].integer_or(usual.memory_limit, 0),
          .speculation = object["speculation"].string_or(usual.speculation),
          .prefix_cache = object["prefix_cache"].boolean_or(usual.prefix_cache),
          .chat_template = object["chat_template"].string_or(usual.chat_template),
          .activation_bits = object["activation_bits"].count_or(usual.activation_bits)};
} catch (const Error& error) {
  throw std::invalid_argument(error.what());
}

}  // namespace lockstep
