#include "text/grammar/reply_structure.h"

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/json.h"
#include "text/grammar/schema_preparation.h"
#include "text/reply/json_repair.h"

namespace lockstep {
namespace {

// Enough for indented JSON. Without a bound, a weak model can write whitespace for ever.
constexpr int kMaxWhitespace = 24;

Json literal(const std::string& text) { return {{"type", "const_string"}, {"value", text}}; }
Json pattern(const char* text) { return {{"type", "regex"}, {"pattern", text}}; }
Json group(const char* type, std::vector<Json> elements) { return {{"type", type}, {"elements", std::move(elements)}}; }
Json sequence(std::vector<Json> elements) { return group("sequence", std::move(elements)); }
Json repeated(const char* type, Json content) { return {{"type", type}, {"content", std::move(content)}}; }

Json matching(Json schema, const char* style) {
  return {{"type", "json_schema"},
          {"json_schema", std::move(schema)},
          {"style", style},
          {"max_whitespace_cnt", kMaxWhitespace}};
}

// Each is written as the family's template replays it.
Json one_call(ToolSyntax syntax, const std::string& name, Json schema) {
  const auto framed = [&](const std::string& before, const char* style, const std::string& after) {
    return sequence({literal(before), matching(std::move(schema), style), literal(after)});
  };
  switch (syntax) {
    case ToolSyntax::kTaggedXml:
      return framed("<tool_call>\n<function=" + name + ">\n", "qwen_xml", "\n</function>\n</tool_call>");
    case ToolSyntax::kGlm:
      return framed("<tool_call>" + name, "glm_xml", "</tool_call>");
    case ToolSyntax::kGemma:
      return framed("<|tool_call>call:" + name, "gemma", "<tool_call|>");
    case ToolSyntax::kKimi:
      return sequence({literal("<|tool_call_begin|>functions." + name + ":"), pattern("[0-9]{1,6}"),
                       framed("<|tool_call_argument_begin|>", "json", "<|tool_call_end|>")});
    case ToolSyntax::kBareJson:
      return framed("{\"name\": " + quote_json(name) + ", \"parameters\": ", "json", "}");
    default:
      return framed("<tool_call>\n{\"name\": " + quote_json(name) + ", \"arguments\": ", "json", "}\n</tool_call>");
  }
}

Json tool_calls(const std::string& only_tool, const ReplyFormat& format) {
  const ToolSyntax syntax = format.tool_syntax;
  if (syntax == ToolSyntax::kNone || !format.tools) fail("there are no tools to call");
  SchemaPreparation preparation(Unenforceable::kIgnore);
  std::vector<Json> choices;
  for (const auto& [name, parameters] : format.tools->get_ref<const Json::object_t&>()) {
    if (!only_tool.empty() && name != only_tool) continue;
    Json schema = parameters.empty() ? Json{{"properties", Json::object()}} : parameters;
    schema["type"] = "object";
    preparation.prepare(schema);
    choices.push_back(one_call(syntax, name, std::move(schema)));
  }
  if (choices.empty()) fail("there is no tool '{:.100}'", only_tool);
  Json calls = group("or", std::move(choices));
  if (only_tool.empty() && format.parallel_tool_calls && syntax != ToolSyntax::kBareJson) {
    calls = repeated("plus", sequence({std::move(calls), pattern("\\n?")}));
  }
  if (syntax != ToolSyntax::kKimi) return calls;
  return sequence({literal("<|tool_calls_section_begin|>"), std::move(calls), literal("<|tool_calls_section_end|>")});
}

Json json_content(const GrammarSpec& spec) {
  Json schema = spec.kind == GrammarSpec::Kind::kJsonObject ? Json{{"type", "object"}} : parse_json(spec.text, "JSON");
  SchemaPreparation(Unenforceable::kRefuse).prepare(schema);
  return matching(std::move(schema), "json");
}

Json reasoning(const ReplyFormat& format) {
  Json block = sequence({{{"type", "tag"},
                          {"begin", format.starts_in_reasoning ? "" : format.reasoning_open},
                          {"content", {{"type", "any_text"}}},
                          {"end", format.reasoning_close}},
                         pattern("\\n{0,2}")});
  return format.starts_in_reasoning ? block : repeated("optional", sequence({pattern("\\n?"), std::move(block)}));
}

}  // namespace

std::string describe_reply(const GrammarSpec& spec, const ReplyFormat& format) {
  Json reply = spec.kind == GrammarSpec::Kind::kToolCall ? tool_calls(spec.tool_name, format) : json_content(spec);
  if (!format.reasoning_close.empty()) reply = sequence({reasoning(format), std::move(reply)});
  return dump_json({{"type", "structural_tag"}, {"format", std::move(reply)}});
}

}  // namespace lockstep
