// The input is a chat template.

#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "fuzz.h"
#include "text/jinja/template.h"

namespace lockstep {

void fuzz(std::string_view input) {
  static const Json kVariables = parse_json(R"({"add_generation_prompt": true, "text": " Añ b\tc 🦊\n",
      "numbers": [3, 1, 2], "record": {"z": null, "a": [true, 1.5]}, "people": [{"name": "bo", "age": 7}, {"age": 9}],
      "tools": [{"function": {"name": "f", "description": "d", "parameters": {"properties": {"p": {}}}}}],
      "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>r</think>a",
      "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {"p": 1}}}]}]})",
                                            "variables");
  const jinja::Template parsed(input);
  const auto render = [&parsed](bool from_user) {
    const auto bind = [from_user](jinja::Dict& variables) {
      for (const auto& [name, value] : kVariables.get_ref<const Json::object_t&>()) {
        variables.set(name, jinja::Value::from_json(value, from_user));
      }
    };
    return parsed.render(bind, 0, {.steps = 200'000, .bytes = 8 << 20});
  };
  const MarkedText plain = render(false);
  const MarkedText marked = render(true);
  require_property(is_valid_utf8(plain.str()), "a prompt is UTF-8");
  require_property(plain.str() == marked.str(), "marking users' text changes no byte");
  require_property(plain.user_ranges().empty(), "only users' text is marked");
  for (const MarkedText::Range& range : marked.user_ranges()) {
    require_property(range.begin < range.end && range.end <= marked.size(), "a mark lies inside the prompt");
  }
}

}  // namespace lockstep
