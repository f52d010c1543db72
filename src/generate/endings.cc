#include "generate/endings.h"

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.h"

namespace lockstep {
namespace {

using Form = ReplyRules::Form;

Form form_of(const GenerationRequest& request) {
  const Chat* chat = std::get_if<Chat>(&request.input);
  if (chat != nullptr && chat->must_call()) return Form::kCalls;
  if (!request.response_format) return Form::kFree;
  const GrammarSpec::Kind kind = request.response_format->kind;
  if (kind == GrammarSpec::Kind::kJsonObject) return Form::kAnyJsonObject;
  return kind == GrammarSpec::Kind::kJsonSchema ? Form::kJson : Form::kText;
}

// A grammar guards only the calls that open in the family's own way, and the parser accepts more.
void match_strict_tools(const ServedModel& model, const Chat& chat, const ReplyFormat& format, ReplyRules& rules,
                        const std::stop_token& stop) {
  if (format.strict_tools.empty()) return;
  for (const auto& [name, schema] : format.tools->get_ref<const Json::object_t&>()) {
    if (schema.empty() || !std::ranges::binary_search(format.strict_tools, name)) continue;
    if (chat.tool_use == ToolUse::kNamed && name != chat.named_tool) continue;
    const GrammarSpec spec{.kind = GrammarSpec::Kind::kJsonSchema, .text = dump_json(schema)};
    rules.match_arguments.emplace(name, model.grammars.compile_matcher(spec, stop));
  }
}

// A grammar allows the tokenizer's ends of turn only where the reply is complete. It knows no other stop token.
std::vector<TokenId> take_optional_stops(const Tokenizer& tokenizer, std::vector<Request>& prompts) {
  std::vector<TokenId> optional = prompts.front().stop_tokens;
  std::erase_if(optional, [&](TokenId token) { return tokenizer.ends_turn(token); });
  for (Request& prompt : prompts) {
    std::erase_if(prompt.stop_tokens, [&](TokenId token) { return std::ranges::count(optional, token) > 0; });
  }
  return optional;
}

// The masks of a text are exact, so it is matched a second time only if something else may end it or look like it.
bool text_needs_matching(const GenerationRequest& request, const PreparedRequest& prepared) {
  const ReplyFormat& format = prepared.format;
  return !request.stop_strings.empty() || !prepared.optional_stops.empty() || format.tools ||
         (!format.reasoning_open.empty() && !format.starts_in_reasoning);
}

}  // namespace

void set_endings(const ServedModel& model, const GenerationRequest& request, PreparedRequest& prepared,
                 const std::stop_token& stop) {
  prepared.stop_strings = request.stop_strings;
  prepared.include_stop = request.include_stop;
  if (!request.needs_compiling()) return;
  ReplyRules rules{.form = form_of(request)};
  prepared.optional_stops = take_optional_stops(model.tokenizer, prepared.prompts);
  if (rules.has_answer() && (rules.form != Form::kText || text_needs_matching(request, prepared))) {
    rules.match_answer = model.grammars.compile_matcher(*request.response_format, stop);
  }
  if (const Chat* chat = std::get_if<Chat>(&request.input))
    match_strict_tools(model, *chat, prepared.format, rules, stop);
  prepared.rules = std::make_shared<const ReplyRules>(std::move(rules));
}

}  // namespace lockstep
