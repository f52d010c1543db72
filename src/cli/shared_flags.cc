#include "cli/shared_flags.h"

#include <algorithm>
#include <filesystem>

#include "base/files.h"
#include "base/strings.h"
#include "base/units.h"

namespace lockstep {
namespace {

using Type = OptionTarget::Type;

std::string help_of(const Option& option) {
  if (option.changes_bits == ChangesBits::kNever) return option.help;
  if (option.changes_bits == ChangesBits::kWithImages) return option.help;
  const bool always = option.changes_bits == ChangesBits::kYes;
  return fmt::format("{}; changes the results{}", option.help, always ? "" : " only with quantised activations");
}

std::string read_whole_text(const std::string& path) {
  std::string text = read_text_file(path);
  if (text.empty()) fail<UsageError>("{} is empty", path);
  return text;
}

void add_flag(Flags& flags, const Option& option) {
  const auto add = [&](const char* value_name, auto convert) -> Flag& {
    const auto store = [option, convert](const std::string& text) { option.set(convert(text)); };
    Flag& flag = flags.custom(option.flag, value_name, store, help_of(option));
    flag.choices = option.target.choices;
    flag.shown_default = option.target.shown_default;
    return flag;
  };
  switch (option.target.type) {
    case Type::kSwitch:
      add("", [on = !std::string_view(option.flag).starts_with("--no-")](const std::string& /*text*/) { return on; });
      break;
    case Type::kCount:
      add("N", parse_number<int64_t>).range(0, option.target.highest);
      break;
    case Type::kBytes:
      add("SIZE", [](const std::string& text) { return static_cast<int64_t>(parse_bytes(text)); });
      break;
    case Type::kChoice:
    case Type::kName:
      add("NAME", std::identity()).only_choices = option.target.type == Type::kChoice;
      break;
    case Type::kFolder:
      add("DIR", std::identity());
      break;
    case Type::kFile:
      add("FILE", std::identity());
      break;
    case Type::kText:
      add("FILE", read_whole_text);
      break;
  }
}

}  // namespace

Flag& add_model_argument(Flags& flags, std::string& model) {
  return flags.option("MODEL", model, "A GGUF file, a Hugging Face folder, or owner/repo[:quant] on the hub")
      .required();
}

void add_option_flags(Flags& flags, SessionOptions& options, std::initializer_list<std::string_view> wanted) {
  for (const Option& option : option_table(options)) {
    flags.heading(std::string(option.group));
    if (std::ranges::count(wanted, option.group) + std::ranges::count(wanted, option.name) > 0) add_flag(flags, option);
  }
  flags.heading();
}

Flag& add_model_flags(Flags& flags, SessionOptions& options) {
  Flag& model = add_model_argument(flags, options.model);
  add_option_flags(flags, options,
                   {option_group::kDevice, option_group::kMemory, option_group::kImages, option_group::kTwin});
  return model;
}

void add_image_access_flags(Flags& flags, ImageAccess& access) {
  const auto add_host = [&access](const std::string& host) {
    if (host.find_first_of("/*@") != std::string::npos) fail<UsageError>("give one host, as in example.org:8080");
    access.hosts.push_back(to_lower(host));
  };
  const auto set_folder = [&access](const std::string& path) { access.folder.emplace(path); };
  flags.custom("--image-host", "HOST", add_host, "Fetch the images that requests name on this host; may be repeated");
  flags.custom("--image-folder", "DIR", set_folder, "Read the images that requests name in this folder");
}

void add_lora_flag(Flags& flags, SessionOptions& options) {
  const auto store = [&options](const std::string& text) {
    const size_t equals = text.find('=');
    // A folder may have such a sign in its own name.
    std::error_code unreadable;
    if (equals == std::string::npos || std::filesystem::is_directory(text, unreadable)) {
      options.adapters.push_back({std::filesystem::weakly_canonical(text, unreadable).filename(), text});
    } else {
      options.adapters.push_back({text.substr(0, equals), text.substr(equals + 1)});
    }
  };
  flags.heading(std::string(option_group::kAdapters));
  flags.custom("--lora", "[NAME=]DIR", store, "A PEFT adapter, which requests choose by name; changes the results");
  flags.heading();
}

void require_one_lora(SessionOptions& options) {
  if (options.adapters.size() > 1) fail<UsageError>("this command applies one --lora, not {}", options.adapters.size());
  options.load.max_loras = 1;
}

void add_session_flags(Flags& flags, SessionOptions& options) {
  add_model_flags(flags, options);
  add_option_flags(flags, options, {option_group::kScheduling, option_group::kChat, option_group::kReplies});
  add_lora_flag(flags, options);
  add_option_flags(flags, options, {option_group::kAdapters});
}

void add_sampling_flags(Flags& flags, SamplingOverrides& sampling) {
  const auto add = [&]<class Number>(const SamplingOption& option, std::optional<Number>& value) {
    const auto store = [option, &value](const std::string& text) {
      option.check("the value", value.emplace(parse_number<Number>(text)));
    };
    flags.custom("--" + replace_all(option.name, "_", "-"), std::is_integral_v<Number> ? "N" : "X", store, option.help);
  };
  flags.heading("Sampling");
  for_each_sampling_option(add, sampling);
  flags.heading();
}

void add_json_flag(Flags& flags, bool& json) { flags.toggle("--json", json, "Print the result as JSON"); }

}  // namespace lockstep
