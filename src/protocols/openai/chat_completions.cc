// POST /v1/chat/completions
#include <algorithm>
#include <utility>

#include "protocols/chat_fields.h"
#include "protocols/openai/choices_writer.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

using Kind = ReplyPart::Kind;

void read_tools(const Field& tools, Chat& chat) {
  for (const Field& tool : tools.items(kMaxTools)) {
    if (tool["type"]) tool["type"].one_of({"function"});
    // The definition is in the templates' shape already, so it is checked and passed on whole.
    const Field function = tool["function"];
    read_name(function["name"]);
    function["description"].string_or("");
    read_schema(function["parameters"]);
    add_tool(chat, tool.object(), true, function);
  }
}

void read_message(const Field& field, Chat& chat) {
  ClientMessage message{
      .role = field["role"].one_of({"system", "developer", "user", "assistant", "tool"}),
      .reasoning = field[field["reasoning_content"].is_set() ? "reasoning_content" : "reasoning"].string_or(""),
      .call_id = field["tool_call_id"].string_or(""),
      .name = field["name"].string_or(""),
  };
  const Author author = author_of_next(chat, message.role);
  const Field content = field["content"];
  for (const Field& part : content.is_array() ? content.items() : std::vector{content}) {
    if (part.is_object() && part["type"].string_or("") == "thinking") {
      append_content(message.reasoning, part["thinking"].otherwise(part["text"]), author);
    } else {
      append_content(message, part, author, chat);
    }
  }
  message.text += field["refusal"].string_or("");
  for (const Field& call : field["tool_calls"].items()) {
    const Field function = call["function"];
    message.calls.push_back(
        {call["id"].string_or(""), function["name"].string(), read_arguments(function["arguments"])});
  }
  read_tools(field["tools"], chat);
  chat.messages.push_back(std::move(message));
}

void read_tool_choice(const Field& choice, Chat& chat) {
  if (!choice.is_object()) {
    chat.tool_use = read_tool_use(choice);
  } else if (choice["type"].one_of({"function", "allowed_tools"}) == "function") {
    chat.tool_use = ToolUse::kNamed;
    chat.named_tool = choice["function"]["name"].string();
  } else {
    chat.tool_use = read_tool_use(choice["allowed_tools"]["mode"]);
    std::map<std::string, Field> allowed;
    for (const Field& tool : choice["allowed_tools"]["tools"].items(kMaxTools)) {
      allowed.emplace(tool["function"]["name"].string(), tool);
    }
    allow_only(chat, allowed);
  }
}

class ChatWriter : public ChoicesWriter {
 public:
  ChatWriter(const ApiCall& call, const PreparedRequest& request, bool logprobs)
      : ChoicesWriter(call, request, {"chatcmpl", "chat.completion", "chat.completion.chunk"}, logprobs) {}

 private:
  bool lists_prompt_ids_per_choice() const override { return false; }

  void write_choice(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress) override {
    const ChoiceRecord& record = transcript.choices[choice];
    if (progress == nullptr) {
      write_message(json, record, choice);
    } else {
      write_delta(json, record, *progress);
    }
    write_chat_logprobs(json, record);
  }

  void write_message(JsonWriter& json, const ChoiceRecord& record, int choice) const {
    const auto is_call = [](const ReplyPart& part) { return part.kind == Kind::kCall; };
    const bool has_calls = std::any_of(record.parts.begin(), record.parts.end(), is_call);
    const std::string content = record.joined(Kind::kContent);
    json.object("message").field("role", "assistant");
    if (has_calls) {
      json.text_or_null("content", content).array("tool_calls");
      for (const ReplyPart& part : record.parts) {
        if (is_call(part)) open_call(json.object(), choice, part).field("arguments", part.text).end().end();
      }
      json.end();
    } else {
      json.field("content", content);
    }
    const std::string reasoning = record.joined(Kind::kReasoning);
    if (!reasoning.empty()) json.field("reasoning_content", reasoning);
    json.end();
  }

  void write_delta(JsonWriter& json, const ChoiceRecord& record, const Progress& progress) const {
    std::string content;
    std::string reasoning;
    bool has_calls = false;
    json.object("delta");
    if (progress.first) json.field("role", "assistant");
    for (const Progress::Piece& piece : progress.pieces) {
      const ReplyPart& part = record.parts[piece.part];
      if (part.kind != Kind::kCall) {
        (part.kind == Kind::kContent ? content : reasoning) += piece.text;
        continue;
      }
      if (!std::exchange(has_calls, true)) json.array("tool_calls");
      json.object().field("index", part.call_index);
      (piece.opens ? open_call(json, progress.choice, part) : json.object("function"))
          .field("arguments", piece.text)
          .end()
          .end();
    }
    if (has_calls) json.end();
    if (!reasoning.empty()) json.field("reasoning_content", reasoning);
    if (!content.empty() || progress.first) json.field("content", content);
    json.end();
  }

  JsonWriter& open_call(JsonWriter& json, int choice, const ReplyPart& call) const {
    json.field("id", call_id("call", choice, call)).field("type", "function");
    return json.object("function").field("name", call.tool);
  }
};

}  // namespace

Chat& read_chat_completion(const ApiCall& call, GenerationRequest& request) {
  const Field& body = call.body;
  Chat& chat = begin_chat(call, request);
  read_tools(body["tools"], chat);
  for (const Field& message : body["messages"].items()) read_message(message, chat);
  if (chat.messages.empty()) body["messages"].refuse("must hold at least one message");
  read_tool_choice(body["tool_choice"], chat);
  chat.parallel_tool_calls = body["parallel_tool_calls"].boolean_or(true);
  request.response_format = read_response_format(body, body["response_format"], body["response_format"]["json_schema"]);
  read_reasoning(body, chat);
  chat.continue_final_message = body["continue_final_message"].boolean_or(false);
  chat.add_generation_prompt = body["add_generation_prompt"].boolean_or(!chat.continue_final_message);
  return chat;
}

ApiAnswer create_chat_completion(const ApiCall& call) {
  const Field& body = call.body;
  refuse_unsupported(body, RequestKind::kChat);
  GenerationRequest request = read_settings(call);
  request.choices = read_choice_count(body);
  request.top_logprobs = static_cast<int>(body["top_logprobs"].integer_or(0, 0, kMaxTopLogprobs));
  const bool logprobs = body["logprobs"].boolean_or(false) || request.top_logprobs > 0;
  read_prompt_outputs(call, body, request);
  read_chat_completion(call, request);

  const auto make_writer = [logprobs](const PlannedReply& plan, const PreparedRequest& prepared) {
    if (plan.request.score_prompt) check_listed_prompts(plan.call.body["messages"], prepared, 1);
    return std::make_unique<ChatWriter>(plan.call, prepared, logprobs);
  };
  return PlannedReply{call, std::move(request), make_writer};
}

}  // namespace lockstep
