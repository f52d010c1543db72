#include "generate/options.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "base/field.h"
#include "base/strings.h"
#include "base/units.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

using Type = OptionTarget::Type;

template <class Value, class Place>
auto store_in(Place& place) {
  return [&place](const OptionValue& value) { place = static_cast<Place>(std::get<Value>(value)); };
}

std::string spell(const OptionValue& value) {
  return std::visit([](const auto& held) { return fmt::format("{}", held); }, value);
}

OptionTarget on_or_off(bool& place) { return {Type::kSwitch, store_in<bool>(place)}; }

OptionTarget count(int& place, int highest = std::numeric_limits<int>::max()) {
  return {.type = Type::kCount, .store = store_in<int64_t>(place), .highest = highest};
}

OptionTarget bytes(int64_t& place) {
  return {Type::kBytes, store_in<int64_t>(place), place > 0 ? format_bytes(place) : "",
          std::numeric_limits<int64_t>::max()};
}

template <class Value>
OptionTarget choice(Value& place, std::vector<std::pair<std::string, Value>> meanings) {
  OptionTarget target{Type::kChoice};
  for (const auto& [name, meaning] : meanings) {
    target.choices.push_back(name);
    if (meaning == place) target.shown_default = name;
  }
  target.store = [&place, meanings = std::move(meanings)](const OptionValue& value) {
    place = std::ranges::find(meanings, spell(value), &std::pair<std::string, Value>::first)->second;
  };
  return target;
}

OptionTarget device_name(BackendOptions& backend) {
  const auto store = [&backend](const OptionValue& value) { select_device(std::get<std::string>(value), backend); };
  return {.type = Type::kName, .store = store, .shown_default = "auto", .choices = device_names()};
}

OptionTarget text(std::string& place, Type type) { return {type, store_in<std::string>(place)}; }

void read(const Field& field, bool& value) { value = field.boolean_or(value); }
void read(const Field& field, int& value) { value = field.count_or(value); }
void read(const Field& field, int64_t& value) { value = field.integer_or(value, 0); }
void read(const Field& field, std::string& value) { value = field.string_or(value); }

void read(const Field& field, std::optional<int64_t>& value) {
  if (field) read(field, value.emplace());
}

}  // namespace

std::vector<Option> option_table(SessionOptions& session) {
  using namespace option_group;
  BackendOptions& backend = session.backend;
  LoadOptions& load = session.load;
  EngineOptions& engine = session.engine;
#define LOCKSTEP_NAME(member) #member, &LlmOptions::member
  return {
      {LOCKSTEP_NAME(device), "--device", kDevice, device_name(backend),
       "Where the model runs; cuda:N names a GPU, and cuda:0,1 splits the model over two", ChangesBits::kYes},
      {LOCKSTEP_NAME(threads), "--threads", kDevice, count(backend.threads, 1024),
       "CPU threads (default: one per core)"},
      {LOCKSTEP_NAME(instruction_set), "--instruction-set", kDevice,
       choice(backend.instruction_set, {{"best", InstructionSet::kBest},
                                        {"portable", InstructionSet::kPortable},
                                        {"avx2", InstructionSet::kAvx2},
                                        {"avx512", InstructionSet::kAvx512}}),
       "Which kernels to use", ChangesBits::kWithQuantizedActivations},

      {LOCKSTEP_NAME(context), "--context", kMemory, count(load.context),
       "Most tokens in a sequence (default: fitted to free memory)"},
      {LOCKSTEP_NAME(max_sequences), "--max-sequences", kMemory, count(load.max_sequences),
       "Most sequences at once (default: fitted to free memory)"},
      {LOCKSTEP_NAME(pipeline_parallel_size), "--pipeline-parallel-size", kMemory, count(backend.stages, kMaxStages),
       "Devices that share the layers (default: as few GPUs as the model needs)"},
      {LOCKSTEP_NAME(kv_cache_bits), "--kv-cache", kMemory,
       choice(load.kv_type, {{"16", KvType::k16Bit}, {"8", KvType::k8Bit}}), "Bits per cached key or value",
       ChangesBits::kYes},
      {LOCKSTEP_NAME(activation_bits), "--activations", kMemory,
       choice(backend.activation_bits, {{"16", 16}, {"8", 8}, {"4", 4}}),
       "On a GPU, 8 gives FP8 matrices FP8 inputs; 4 does so for NVFP4 too (default: 8 if the checkpoint and the GPU "
       "suit it, else 16)",
       ChangesBits::kYes},
      {LOCKSTEP_NAME(memory_limit), "--memory-limit", kMemory, bytes(load.memory_limit),
       "Most memory to use on each device, such as 12GB"},
      {LOCKSTEP_NAME(pinned_limit), "--pinned-limit", kMemory, bytes(load.pinned_limit),
       "Most host memory for experts; if they need more, they go to disk"},

      {LOCKSTEP_NAME(images), "--no-images", kImages, on_or_off(session.tower.images),
       "Leave the vision tower out, which saves its memory", ChangesBits::kWithImages},
      {LOCKSTEP_NAME(mmproj), "--mmproj", kImages, text(session.tower.mmproj, Type::kFile),
       "The GGUF file of the vision tower (default: the model's own, if it lies beside it)", ChangesBits::kWithImages},
      {LOCKSTEP_NAME(max_image_tokens), "--max-image-tokens", kImages, count(session.tower.max_tokens, kMaxImageTokens),
       "Scale images to at most so many tokens (default: the model's own number, up to 4096)",
       ChangesBits::kWithImages},

      {LOCKSTEP_NAME(twin_format), "--format", kTwin, text(session.twin.format, Type::kName),
       "Weight format, such as bf16, q4_k_m or nvfp4", ChangesBits::kYes},
      {LOCKSTEP_NAME(twin_layers), "--layers", kTwin, count(session.twin.layers), "Keep only the first N layers",
       ChangesBits::kYes},

      {LOCKSTEP_NAME(speculation), "--speculation", kScheduling,
       choice(engine.speculation, {{"auto", Speculation::kAuto},
                                   {"off", Speculation::kOff},
                                   {"ngram", Speculation::kNgram},
                                   {"mtp", Speculation::kMtp}}),
       "Where draft tokens come from"},
      {LOCKSTEP_NAME(draft_length), "--draft-length", kScheduling, count(engine.draft_length, kMaxTentative),
       "Draft tokens per step (default: adapts)"},
      {LOCKSTEP_NAME(step_rows), "--step-rows", kScheduling, count(load.step_rows, 65536),
       "Most tokens in a step (default: suits the device)"},
      {LOCKSTEP_NAME(host_cache), "--host-cache", kScheduling, bytes(load.host_cache_bytes),
       "Host memory for prefixes that leave the GPU, such as 8GB"},
      {LOCKSTEP_NAME(cache_folder), "--cache-folder", kScheduling, text(engine.cache_folder, Type::kFolder),
       "Where prefixes are kept, so that they outlive the process"},
      {LOCKSTEP_NAME(cache_folder_limit), "--cache-folder-limit", kScheduling, bytes(engine.cache_folder_limit),
       "Most bytes in that folder (default: 20GB)"},
      {LOCKSTEP_NAME(prefix_cache), "--no-prefix-cache", kScheduling, on_or_off(engine.prefix_cache),
       "Keep nothing of a request once it has ended"},
      {LOCKSTEP_NAME(graphs), "--no-graphs", kScheduling, on_or_off(engine.replay_graphs),
       "Launch each GPU kernel by itself, without CUDA graphs"},

      {LOCKSTEP_NAME(chat_template), "--chat-template", kChat, text(session.chat_template, Type::kText),
       "A Jinja template to use in place of the model's", ChangesBits::kYes},

      {LOCKSTEP_NAME(logprobs_mode), "--logprobs-mode", kReplies,
       choice(session.processed_logprobs, {{"raw_logprobs", false}, {"processed_logprobs", true}}),
       "A reply's logprobs before or after penalties, temperature and truncation", ChangesBits::kYes},
      {LOCKSTEP_NAME(return_sampling_mask), "--return-sampling-mask", kReplies, on_or_off(session.sampling_masks),
       "With each token, those that top-k, top-p and min-p left"},
      {LOCKSTEP_NAME(enable_return_routed_experts), "--enable-return-routed-experts", kReplies,
       on_or_off(session.routed_experts), "With each reply, the experts that its tokens went to"},

      {LOCKSTEP_NAME(enable_lora), "--enable-lora", kAdapters, on_or_off(load.enable_lora),
       "Make room for adapters; --lora and --weights-folder do so too"},
      {LOCKSTEP_NAME(max_loras), "--max-loras", kAdapters, count(load.max_loras, kMaxAdapterSlots),
       "Most adapters in one batch; more take turns (default: 4, or one for each --lora up to 16)"},
      {LOCKSTEP_NAME(max_lora_rank), "--max-lora-rank", kAdapters, count(load.max_lora_rank, kMaxAdapterRank),
       "Largest rank (default: 16, or the largest of any --lora)"},
  };
#undef LOCKSTEP_NAME
}

void Option::set(const OptionValue& value) const {
  // In the libraries, a zero leaves a choice whose default depends on the model.
  if (target.type == Type::kChoice && target.shown_default.empty() && value == OptionValue(int64_t{0})) return;
  if (target.type == Type::kChoice && std::ranges::count(target.choices, spell(value)) == 0) {
    fail<UsageError>("{} must be one of {}, not '{}'", name, join(target.choices, ", "), spell(value));
  }
  if (target.type == Type::kCount || target.type == Type::kBytes) {
    const int64_t number = std::get<int64_t>(value);
    if (number < 0 || number > target.highest) {
      fail<UsageError>("{} must be from 0 to {}, not {}", name, target.highest, number);
    }
  }
  target.store(value);
}

SessionOptions session_options(const std::string& model, const LlmOptions& options) try {
  SessionOptions session;
  session.model = model;
  if (options.prefix_cache) session.load.host_cache_bytes = serving_host_cache_bytes();
  for (const Option& option : option_table(session)) {
    const auto set = [&]<class Value>(Value LlmOptions::*member) {
      if constexpr (!std::is_same_v<Value, std::optional<int64_t>>) {
        option.set(options.*member);
      } else if (options.*member) {
        option.set(*(options.*member));
      }
    };
    std::visit(set, option.member);
  }
  return session;
} catch (const UsageError& error) {
  throw std::invalid_argument(error.what());
}

LlmOptions parse_llm_options(std::string_view json) try {
  const Json parsed = parse_json(json, "the options");
  if (!parsed.is_object()) fail("the options must be a JSON object");
  const Field object(parsed);
  LlmOptions options;
  SessionOptions unused;
  std::vector<std::string> known;
  for (const Option& option : option_table(unused)) {
    std::visit([&](auto member) { read(object[option.name], options.*member); }, option.member);
    known.emplace_back(option.name);
  }
  for (const auto& [name, value] : object.members()) {
    if (std::ranges::count(known, name) == 0) fail("unknown option '{}'{}", name, did_you_mean(name, known));
  }
  return options;
} catch (const Error& error) {
  throw std::invalid_argument(error.what());
}

}  // namespace lockstep
