#include "text/chat_template.h"

#include <algorithm>

#include "base/strings.h"
#include "text/chat/adaptation.h"
#include "text/chat/conversation.h"
#include "text/chat/prompt_renderer.h"
#include "text/tokenizer.h"

namespace lockstep {
namespace {

constexpr std::string_view kChatMl =
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

std::string default_source(const Tokenizer& tokenizer) {
  const TokenizerInfo& info = tokenizer.info();
  if (!info.chat_template.empty()) return info.chat_template;
  const std::vector<TokenId> framing = tokenizer.encode("");
  return (!framing.empty() && framing[0] == info.bos ? "{{ bos_token }}" : "") + std::string(kChatMl);
}

// The level itself if the template accepts it, else the next higher one that it does, else its highest.
std::string_view nearest_effort(std::string_view wanted, const std::vector<std::string_view>& accepted) {
  const auto* level = std::find(kEffortLevels.begin(), kEffortLevels.end(), wanted == "none" ? "minimal" : wanted);
  if (level == kEffortLevels.end()) {
    fail<UsageError>("the reasoning effort '{:.40}' is none of none, minimal, low, medium, high, xhigh and max",
                     wanted);
  }
  const auto* found = std::find_first_of(level, kEffortLevels.end(), accepted.begin(), accepted.end());
  return found != kEffortLevels.end() ? *found : accepted.empty() ? "" : accepted.back();
}

Json template_variables(const ChatRequest& request, const TemplateTraits& traits) {
  if (!request.variables.is_null() && !request.variables.is_object()) {
    fail<UsageError>("the template's variables must be an object");
  }
  Json variables = request.variables.is_null() ? Json::object() : request.variables;
  if (request.asks_to_think && request.reasoning_effort != "none") variables.emplace("enable_thinking", true);
  variables["add_generation_prompt"] = request.add_generation_prompt && !request.continue_final_message;
  if (request.reasoning_effort == "none" && traits.thinking_switch) {
    variables.emplace("enable_thinking", false);
  } else if (!request.reasoning_effort.empty()) {
    const std::string_view level = nearest_effort(request.reasoning_effort, traits.effort_levels);
    if (!level.empty()) variables.emplace("reasoning_effort", level);
  }
  return variables;
}

// Rendering takes several copies of a conversation, and some templates take quadratic time.
void check_length(const Conversation& conversation, const PromptRenderer& renderer,
                  const PromptRenderer::Options& options, const Tokenizer& tokenizer, int context) {
  refuse_far_too_long(size_in_bytes(conversation), context, [&](size_t bytes) -> size_t {
    try {
      const Conversation excerpt = excerpt_of(conversation, bytes);
      return tokenizer.encode(finish_prompt(renderer.render(options, &excerpt), false), context).size();
    } catch (const jinja::LimitError&) {
      throw;
    } catch (const UsageError&) {
      return 0;  // The template may still accept the whole.
    }
  });
}

void add_missing_bos(const Tokenizer& tokenizer, ChatPrompt& prompt) {
  const TokenizerInfo& info = tokenizer.info();
  if (!info.bos_starts_chat) return;
  // Some templates let a line break slip out before theirs.
  const auto first = std::ranges::find_if(
      prompt.tokens, [&](TokenId token) { return token == info.bos || !trim(tokenizer.token_bytes(token)).empty(); });
  if (first != prompt.tokens.end() && *first == info.bos) return;
  prompt.tokens.insert(prompt.tokens.begin(), *info.bos);
  prompt.text.insert(0, tokenizer.token_bytes(*info.bos));
}

void place_reasoning(const TemplateTraits& traits, const MarkedText& prompt, ReplyFormat& format) {
  if (traits.reasoning_open.empty() || prompt.find_marker_before(prompt.size(), traits.reasoning_close)) return;
  format.reasoning_open = traits.reasoning_open;
  format.reasoning_close = traits.reasoning_close;
  format.after_reasoning = traits.after_reasoning;
  format.starts_in_reasoning = prompt.find_marker_before(prompt.size(), traits.reasoning_open).has_value();
}

bool names_role(std::string_view source, std::string_view role) {
  return source.find(fmt::format("'{}'", role)) != std::string_view::npos ||
         source.find(fmt::format("\"{}\"", role)) != std::string_view::npos;
}

}  // namespace

struct ChatTemplate::StudiedTemplate {
  StudiedTemplate(std::string_view source, const Tokenizer& tokenizer) try
      : renderer(source, &tokenizer),
        traits(study_template(source, renderer, tokenizer)),
        takes_pairs(names_role(source, "query") && names_role(source, "document")) {
  } catch (const Error& error) {
    fail("the chat template is not valid: {}", error.what());
  }

  PromptRenderer renderer;
  TemplateTraits traits;
  bool takes_pairs;
};

ChatTemplate::ChatTemplate(Tokenizer tokenizer, const std::string& source) : tokenizer_(std::move(tokenizer)) {
  standard_ = std::make_shared<StudiedTemplate>(source.empty() ? default_source(tokenizer_) : source, tokenizer_);
  const std::string& second = tokenizer_.info().tool_chat_template;
  for_tools_ = source.empty() && !second.empty() ? std::make_shared<StudiedTemplate>(second, tokenizer_) : standard_;
}

ChatPrompt ChatTemplate::render(const ChatRequest& request, std::optional<int> context) const {
  Json schemas = read_tool_schemas(request.tools);
  const bool has_tools = !schemas.empty();
  const auto& [renderer, traits, takes_pairs] = has_tools ? *for_tools_ : *standard_;

  Conversation conversation{mark_messages(request.messages), has_tools ? request.tools : Json()};
  std::optional<Prefill> prefill;
  if (request.continue_final_message) prefill.emplace(traits, conversation.messages.back(), has_tools);
  adapt_conversation(traits, conversation);
  const Json variables = template_variables(request, traits);
  PromptRenderer::Options options{&variables, traits.arguments_as_text, request.now.value_or(std::time(nullptr))};
  if (traits.has_channels) options.reasoning_key = "thinking";
  options.content_as_parts = traits.content_as_parts;
  if (context) check_length(conversation, renderer, options, tokenizer_, *context);
  MarkedText text = finish_prompt(renderer.render(options, &conversation), prefill.has_value());
  if (prefill) prefill->complete(text);

  ChatPrompt prompt{.tokens = tokenizer_.encode(text, context)};
  prompt.text = text.str();
  add_missing_bos(tokenizer_, prompt);
  prompt.reply_format.drops_leading_space = tokenizer_.drops_leading_space();
  prompt.reply_format.has_channels = traits.has_channels;
  prefill ? prefill->describe(prompt.reply_format) : place_reasoning(traits, text, prompt.reply_format);
  if (has_tools) {
    prompt.reply_format.tool_syntax = traits.tool_syntax;
    prompt.reply_format.tools = std::make_shared<const Json>(std::move(schemas));
    prompt.reply_format.parallel_tool_calls = request.parallel_tool_calls;
  }
  return prompt;
}

bool ChatTemplate::takes_pairs() const { return standard_->takes_pairs; }

std::vector<TokenId> ChatTemplate::render_pair(const std::string& instruction, const std::string& query,
                                               const std::string& document, std::optional<int> context) const {
  Conversation pair;
  Json variables = Json::object();
  if (!instruction.empty()) {
    pair.messages.push_back({.role = "system", .content = MarkedText(instruction, true)});
    variables["instruction"] = instruction;
  }
  pair.messages.push_back({.role = "query", .content = MarkedText(query, true)});
  pair.messages.push_back({.role = "document", .content = MarkedText(document, true)});
  return tokenizer_.encode(standard_->renderer.render({.variables = &variables}, &pair), context);
}

}  // namespace lockstep
