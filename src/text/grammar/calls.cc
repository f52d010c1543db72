#include "text/grammar/calls.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "text/grammar/rules/basic_rules.h"
#include "text/grammar/rules/json_rules.h"
#include "text/reply/call_reader.h"
#include "text/reply/json_repair.h"

namespace lockstep::grammar {
namespace {

constexpr char kSectionStart[] = "<|tool_calls_section_begin|>";

// A call up to the end of its tool's name.
std::string header(ToolSyntax syntax, const std::string& name) {
  switch (syntax) {
    case ToolSyntax::kTaggedXml:
      return "<tool_call>\n<function=" + name + ">";
    case ToolSyntax::kGlm:
      return "<tool_call>" + name;
    case ToolSyntax::kGemma:
      return "<|tool_call>call:" + name;
    case ToolSyntax::kKimi:
      return "<|tool_call_begin|>functions." + name + ":";
    case ToolSyntax::kMistral:
      return std::string(kMistralCalls) + name;
    case ToolSyntax::kMistralList:
    case ToolSyntax::kBareJson:
      return "{\"name\": " + quote_json(name);
    default:
      return "<tool_call>\n{\"name\": " + quote_json(name);
  }
}

class CallRules {
 public:
  CallRules(const ReplyFormat& format, Rules& rules, Budget& budget)
      : format_(format), rules_(rules), budget_(budget), values_(call_syntax(format.tool_syntax, rules, budget)) {}

  std::vector<NamedArguments> each_tool(std::string_view only_tool, const Rule* loose) {
    std::vector<NamedArguments> found;
    for (const auto& [name, parameters] : tools()) {
      if (!only_tool.empty() && name != only_tool) continue;
      found.push_back({name, loose != nullptr && !is_strict(name) ? loose : arguments(name, parameters)});
    }
    return found;
  }

  const Rule* forced(std::string_view only_tool) {
    const std::vector<NamedArguments> callable = each_tool(only_tool, nullptr);
    if (callable.empty()) fail<UsageError>("there is no tool '{:.100}'", only_tool);
    const Rule* call = any_call(callable);
    if (syntax() == ToolSyntax::kMistralList) {
      return sequence({literal(std::string(kMistralCalls)), list_of(call, only_tool.empty())});
    }
    const Rule* calls = syntax() == ToolSyntax::kTaggedXml ? sequence({call, literal("\n</tool_call>")}) : call;
    if (only_tool.empty() && format_.parallel_tool_calls && syntax() != ToolSyntax::kBareJson) {
      auto* more = rules_.make<ChoiceRule>(std::vector{literal("")});
      calls = sequence({calls, rules_.make<ChoiceRule>(std::vector{literal(""), literal("\n")}), more});
      more->add(calls);
    }
    return syntax() == ToolSyntax::kKimi
               ? sequence({literal(kSectionStart), calls, literal("<|tool_calls_section_end|>")})
               : calls;
  }

  const Rule* guard(bool withholds) {
    if (syntax() == ToolSyntax::kMistralList) return list_guard();
    auto* start = rules_.make<ChoiceRule>();
    auto* later = rules_.make<ChoiceRule>();
    std::vector<std::pair<std::string, const Rule*>> calls;  // each header, and what follows it
    std::vector<FreeTextRule::Marker> first_markers;
    for (const auto& [name, parameters] : tools()) {
      const Rule* rest =
          is_strict(name) ? sequence({after_header(arguments(name, parameters)), start}) : after_free_header(later);
      calls.emplace_back(header(syntax(), name), rest);
      if (syntax() == ToolSyntax::kKimi) calls.emplace_back(kSectionStart + header(syntax(), name), rest);
      if (syntax() == ToolSyntax::kTaggedXml) calls.emplace_back("<function=" + name + ">", rest);
      // Such a call has no marker, so any other object is left to be the reply's content.
      if (syntax() == ToolSyntax::kBareJson && !withholds && is_strict(name)) {
        for (const char* before : {R"({"name": )", R"({"name":)", R"({"type": "function", "name": )"}) {
          budget_.spend(128 * (name.size() + 2));
          first_markers.push_back({before + quote_json(name), rest, true});
        }
      }
    }
    const auto after = [&](std::string_view opener) {
      auto* choice = rules_.make<ChoiceRule>();
      for (const auto& [text, rest] : calls) {
        if (text.starts_with(opener)) choice->add(sequence({literal(text.substr(opener.size())), rest}));
      }
      return choice;
    };
    std::vector<FreeTextRule::Marker> markers;
    for (const std::string_view opener : call_markers(syntax()).openers)
      markers.push_back({std::string(opener), after(opener)});
    if (syntax() == ToolSyntax::kBareJson && withholds) first_markers.push_back({"{", after("{"), true});
    if (!first_markers.empty() && !format_.reasoning_close.empty()) markers.push_back({format_.reasoning_close, start});
    later->add(rules_.make<FreeTextRule>(markers, true));
    markers.insert(markers.end(), first_markers.begin(), first_markers.end());
    start->add(rules_.make<FreeTextRule>(markers, true));
    return start;
  }

 private:
  ToolSyntax syntax() const { return format_.tool_syntax; }
  const Json::object_t& tools() const {
    static const Json::object_t none;
    return format_.tools ? format_.tools->get_ref<const Json::object_t&>() : none;
  }
  bool is_strict(const std::string& name) const {
    return std::binary_search(format_.strict_tools.begin(), format_.strict_tools.end(), name);
  }
  const Rule* literal(std::string text, LiteralRule::Padding padding = LiteralRule::kTight) {
    budget_.spend(16 + text.size());
    return rules_.make<LiteralRule>(std::move(text), padding);
  }
  const Rule* sequence(std::vector<const Rule*> parts) { return rules_.make<SequenceRule>(std::move(parts)); }

  const Rule* optional(const Rule* rule) { return rules_.make<ChoiceRule>(std::vector{literal(""), rule}); }

  const Rule* any_call(const std::vector<NamedArguments>& callable) {
    auto* call = rules_.make<ChoiceRule>();
    for (const auto& [name, values] : callable)
      call->add(sequence({literal(header(syntax(), name)), after_header(values)}));
    return call;
  }

  const Rule* list_of(const Rule* call, bool may_repeat) {
    auto* rest = rules_.make<ChoiceRule>(std::vector{literal("]")});
    if (may_repeat && format_.parallel_tool_calls) rest->add(sequence({literal(",", LiteralRule::kAfter), call, rest}));
    return sequence({optional(literal(" ")), literal("["), call, rest});
  }

  // One marker opens all the calls, so the rules must follow the list to its end.
  const Rule* list_guard() {
    auto* text = rules_.make<ChoiceRule>();
    const Rule* calls = tools().empty() ? rules_.make<ChoiceRule>()
                                        : sequence({list_of(any_call(each_tool("", any_arguments())), true), text});
    text->add(rules_.make<FreeTextRule>(std::vector<FreeTextRule::Marker>{{std::string(kMistralCalls), calls}}, true));
    return text;
  }

  const Rule* arguments(const std::string& name, const Json& parameters) {
    const Json none = {{"properties", Json::object()}};
    const Json& schema = parameters.empty() ? none : parameters;
    try {
      return is_strict(name) ? compile_arguments(schema, Unusable::kRefuse, values_, rules_, budget_)
                             : compile_arguments(schema, Unusable::kIgnore, values_, rules_, budget_.spare());
    } catch (const UsageError& error) {
      if (is_strict(name)) fail<UsageError>("in the strict tool '{:.100}', {}", name, error.what());
    }
    // One odd tool among a client's hundred must not fail the request.
    return any_arguments();
  }

  const Rule* any_arguments() {
    if (any_arguments_ == nullptr)
      any_arguments_ = compile_arguments(Json::object(), Unusable::kRefuse, values_, rules_, budget_);
    return any_arguments_;
  }

  // To the end of the call, but for the </tool_call> around a <function>.
  const Rule* after_header(const Rule* values) {
    const auto in_object = [&](const char* key) {
      return sequence({literal(",", LiteralRule::kAfter), literal(key), literal(":", LiteralRule::kAfter), values,
                       literal("}", LiteralRule::kBefore)});
    };
    switch (syntax()) {
      case ToolSyntax::kTaggedXml:
      case ToolSyntax::kGlm:
        return values;
      case ToolSyntax::kGemma:
        return sequence({values, literal("<tool_call|>")});
      case ToolSyntax::kKimi:
        return sequence({call_id(), literal("<|tool_call_argument_begin|>"), values, literal("<|tool_call_end|>")});
      case ToolSyntax::kMistral:
        return sequence({optional(sequence({literal(std::string(kMistralId)), call_id()})),
                         literal(std::string(kMistralArguments)), values});
      case ToolSyntax::kMistralList:
        values = sequence({values, optional(sequence({literal(R"(, "id": ")"), call_id(), literal("\"")}))});
        return in_object("\"arguments\"");
      case ToolSyntax::kBareJson:
        return in_object("\"parameters\"");
      default:
        return sequence({in_object("\"arguments\""), literal("\n</tool_call>")});
    }
  }

  const Rule* call_id() {
    if (call_id_ != nullptr) return call_id_;
    const StringShape ids{.dfa =
                              texts_matching(syntax() == ToolSyntax::kKimi ? R"(\d{1,6})" : "[0-9A-Za-z]{9}", budget_)};
    return call_id_ = rules_.make<TextRule>(std::make_shared<const TextLanguage>(ids, budget_), Spelling());
  }

  // Where a header has no closing mark, the next byte must still end the name.
  const Rule* after_free_header(const Rule* text) {
    if (syntax() == ToolSyntax::kGemma) return sequence({literal("{"), text});
    if (syntax() == ToolSyntax::kMistral) return sequence({literal("["), text});
    if (syntax() != ToolSyntax::kGlm) return text;
    return sequence({rules_.make<ChoiceRule>(std::vector{literal("<"), literal("\n")}), text});
  }

  const ReplyFormat& format_;
  Rules& rules_;
  Budget& budget_;
  CallSyntax values_;
  const Rule* any_arguments_ = nullptr;
  const Rule* call_id_ = nullptr;
};

}  // namespace

std::vector<NamedArguments> compile_tools(const ReplyFormat& format, std::string_view only_tool, const Rule* loose,
                                          Rules& rules, Budget& budget) {
  return CallRules(format, rules, budget).each_tool(only_tool, loose);
}

const Rule* compile_calls(const ReplyFormat& format, std::string_view only_tool, Rules& rules, Budget& budget) {
  if (format.tool_syntax == ToolSyntax::kNone) fail<UsageError>("there are no tools to call");
  return CallRules(format, rules, budget).forced(only_tool);
}

const Rule* compile_call_guard(const ReplyFormat& format, bool withholds, Rules& rules, Budget& budget) {
  return CallRules(format, rules, budget).guard(withholds);
}

}  // namespace lockstep::grammar
