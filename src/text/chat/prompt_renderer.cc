#include "text/chat/prompt_renderer.h"

#include "text/chat/conversation.h"
#include "text/jinja/printing.h"

namespace lockstep {
namespace {

using jinja::Value;

Value user_text(const std::string& text) { return MarkedText(text, true); }

Value call_value(const ToolCall& call, bool arguments_as_text) {
  const Value arguments = Value::from_json(call.arguments, true);
  const Value function = Value::dict();
  function.as_dict().set("name", user_text(call.name));
  function.as_dict().set("arguments", arguments_as_text ? jinja::to_json(arguments) : arguments);
  Value value = Value::dict();
  value.as_dict().set("id", user_text(call.id));
  value.as_dict().set("type", "function");
  value.as_dict().set("function", function);
  return value;
}

Value content_value(const MarkedText& content, bool as_parts) {
  const std::vector<MarkedText> texts = split_at_images(content);
  if (texts.size() == 1 && !as_parts) return content;
  Value parts = Value::list();
  const auto add_part = [&](const char* type) {
    Value part = Value::dict();
    part.as_dict().set("type", type);
    parts.as_list().push_back(part);
    return part;
  };
  for (const MarkedText& text : texts) {
    if (&text != &texts.front()) add_part("image");
    if (text.size() > 0 || texts.size() == 1) add_part("text").as_dict().set("text", text);
  }
  return parts;
}

Value message_value(const Message& message, const PromptRenderer::Options& options) {
  Value value = Value::dict();
  jinja::Dict& fields = value.as_dict();
  // Some templates build a control token from the role.
  const std::string& role = message.role;
  fields.set("role", MarkedText(role, role != "system" && role != "user" && role != "assistant" && role != "tool"));
  fields.set("content", content_value(message.content, options.content_as_parts));
  if (!message.reasoning.empty()) fields.set(options.reasoning_key, user_text(message.reasoning));
  if (!message.name.empty()) fields.set("name", user_text(message.name));
  if (role == "tool") fields.set("tool_call_id", user_text(message.call_id));
  if (message.calls.empty()) return value;
  const Value calls = Value::list();
  for (const ToolCall& call : message.calls) calls.as_list().push_back(call_value(call, options.arguments_as_text));
  fields.set("tool_calls", calls);
  return value;
}

}  // namespace

PromptRenderer::PromptRenderer(std::string_view source, const Tokenizer* tokenizer) : template_(source) {
  if (tokenizer == nullptr) return;
  const TokenizerInfo& info = tokenizer->info();
  for (const auto& [name, token] : {std::pair("bos_token", info.bos), std::pair("eos_token", info.eos),
                                    std::pair("pad_token", info.pad), std::pair("unk_token", info.unknown)}) {
    if (token) special_tokens_.emplace_back(name, tokenizer->token_bytes(*token));
  }
  special_tokens_.insert(special_tokens_.end(), info.named_tokens.begin(), info.named_tokens.end());
}

MarkedText PromptRenderer::render(const Options& options, const Conversation* conversation) const {
  const auto bind = [&](jinja::Dict& variables) {
    variables.set("tools", Value::none());
    variables.set("documents", Value::none());
    variables.set("add_generation_prompt", false);
    for (const auto& [name, text] : special_tokens_) variables.set(name, text);
    if (options.variables != nullptr) {
      for (const auto& [name, value] : options.variables->get_ref<const Json::object_t&>()) {
        variables.set(name, Value::from_json(value, conversation != nullptr));
      }
    }
    if (conversation == nullptr) return;
    const Value messages = Value::list();
    for (const Message& message : conversation->messages) {
      messages.as_list().push_back(message_value(message, options));
    }
    variables.set("messages", messages);
    variables.set("tools", Value::from_json(conversation->tools, true));
  };
  return template_.render(bind, options.now, options.limits);
}

}  // namespace lockstep
