// Prints both option tables as JSON.
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "generate/options.h"
#include "model/sampling_options.h"

namespace lockstep {
namespace {

Json as_json(const auto& value) { return value; }
Json as_json(const std::optional<int64_t>& value) { return value ? Json(*value) : Json(); }

Json tables() {
  Json result;
  SessionOptions session;
  const LlmOptions defaults;
  for (const Option& option : option_table(session)) {
    const bool is_choice = option.target.type == OptionTarget::Type::kChoice;
    result["loading"][option.name] = {
        {"flag", option.flag},
        {"default", std::visit([&](auto member) { return as_json(defaults.*member); }, option.member)},
        {"flag_default", option.target.shown_default},
        {"choices", is_choice ? Json(option.target.choices) : Json::array()},
        {"changes_bits", option.changes_bits == ChangesBits::kYes},
        {"changes_quantized_bits", option.changes_bits == ChangesBits::kWithQuantizedActivations}};
  }
  for_each_sampling_option([&](const SamplingOption& option) { result["sampling"].push_back(option.name); });
  return result;
}

}  // namespace
}  // namespace lockstep

int main() { lockstep::write_stdout(lockstep::dump_json(lockstep::tables()) + "\n"); }
