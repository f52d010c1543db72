// POST /v1/messages and /v1/messages/count_tokens: Anthropic's API.
#include <utility>

#include "base/log.h"
#include "server/api/conversation.h"
#include "server/api/reply_header.h"
#include "server/api/settings.h"
#include "server/api/typed_events.h"

namespace lockstep {
namespace {

using Kind = ReplyPart::Kind;

// Claude Code changes this block with every request, which would defeat the prefix cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

void read_system(const Field& system, ClientChat& conversation) {
  std::string joined;
  for (std::string_view text : read_texts(system)) {
    if (text.starts_with(kBillingHeader)) {
      // In a plain string, the real prompt follows on the next line.
      const size_t line_end = system.is_string() ? text.find('\n') : std::string_view::npos;
      text = line_end == std::string_view::npos ? "" : text.substr(line_end + 1);
    }
    if (!text.empty()) joined.append(joined.empty() ? "" : "\n\n").append(text);
  }
  if (!joined.empty()) conversation.messages.push_back({.role = "system", .texts = {joined}});
}

// Tool results are blocks of a user's message here, and messages of their own in templates.
void read_message(const Field& field, std::vector<ClientChat::Message>& messages) {
  ClientChat::Message message{.role = field["role"].one_of({"user", "assistant", "system"})};
  const Field content = field["content"];
  if (!content.is_array()) message.texts.push_back(content.string());
  bool has_results = false;
  for (const Field& block : content.is_array() ? content.items() : std::vector<Field>()) {
    const std::string type = block["type"].one_of({"text", "thinking", "redacted_thinking", "tool_use", "tool_result"});
    if (type == "text") {
      message.texts.push_back(block["text"].string());
    } else if (type == "thinking") {
      message.reasoning += block["thinking"].string();
    } else if (type == "tool_use") {
      const Field input = block["input"];
      message.calls.push_back({.id = block["id"].string_or(""),
                               .tool = block["name"].string(),
                               .arguments = input.is_object() ? input.dump() : input.string_or("{}")});
    } else if (type == "tool_result") {
      has_results = true;
      messages.push_back(
          {.role = "tool", .texts = read_texts(block["content"]), .call_id = block["tool_use_id"].string_or("")});
    }
  }
  if (!has_results || !message.texts.empty()) messages.push_back(std::move(message));
}

void read_tools(const Field& body, ClientChat& conversation) {
  for (const Field& tool : body["tools"].items(kMaxTools)) {
    if (const std::string type = tool["type"].string_or("custom"); type != "custom" && !tool["input_schema"]) {
      log_warning("skipping a tool of type {:.40}, which only Anthropic's service defines", type);
      continue;
    }
    conversation.tools.push_back({.name = tool["name"].string(),
                                  .description = tool["description"].string_or(""),
                                  .schema = read_schema(tool["input_schema"])});
  }
  const Field choice = body["tool_choice"];
  if (!choice) return;
  const std::string type = choice["type"].one_of({"auto", "any", "tool", "none"});
  if (type == "any") conversation.tool_use = ClientChat::ToolUse::kRequired;
  if (type == "none") conversation.tool_use = ClientChat::ToolUse::kNone;
  if (type == "tool") {
    conversation.tool_use = ClientChat::ToolUse::kNamed;
    conversation.named_tool = choice["name"].string();
  }
  conversation.parallel_calls = !choice["disable_parallel_tool_use"].boolean_or(false);
}

// As in Anthropic's service, the model thinks only when asked to.
void read_thinking(const Field& body, ClientChat& conversation) {
  const Field thinking = body["thinking"];
  conversation.effort = read_effort(body["output_config"]["effort"]);
  if (!thinking) {
    if (conversation.effort.empty()) conversation.effort = "none";
  } else if (thinking["type"].one_of({"enabled", "adaptive", "disabled"}) == "disabled") {
    conversation.effort = "none";
  } else {
    if (conversation.effort.empty()) conversation.effort = "medium";
    if (thinking["budget_tokens"]) conversation.reasoning_budget = thinking["budget_tokens"].count_or(0);
  }
}

ClientChat read_conversation(const Field& body) {
  refuse_unsupported(body, {"container", "mcp_servers"});
  ClientChat conversation;
  read_system(body["system"], conversation);
  const std::vector<Field> messages = body["messages"].items();
  if (messages.empty()) body["messages"].refuse("must hold at least one message");
  for (const Field& message : messages) read_message(message, conversation.messages);
  const ClientChat::Message& last = conversation.messages.back();
  conversation.continue_final_message = last.role == "assistant" && last.calls.empty();
  conversation.add_generation_prompt = !conversation.continue_final_message;
  read_tools(body, conversation);
  read_thinking(body, conversation);
  const Field format = body["output_config"]["format"].otherwise(body["output_format"]);
  read_reply_format(format, format, conversation);
  conversation.template_variables = body["chat_template_kwargs"];
  return conversation;
}

std::string_view stop_reason(Ending ending) {
  switch (ending) {
    case Ending::kEndOfTurn:
      return "end_turn";
    case Ending::kStopString:
      return "stop_sequence";
    case Ending::kToolCalls:
      return "tool_use";
    case Ending::kLength:
      return "max_tokens";
    default:
      return "";
  }
}

// An unstreamed input must be an object, even if the reply was cut off inside it.
std::string input_object(const ReplyPart& call) { return compact_json_object(call.text).value_or("{}"); }

class MessageWriter : public ReplyWriter {
 public:
  MessageWriter(const ApiCall& call, const Task& task) : header_(call, task) {}

  std::string whole(const Transcript& transcript) override {
    JsonWriter json;
    write_message(json, transcript.choices.front(), transcript.usage);
    return json.finish();
  }

  std::string keep_alive() const override { return server_event("ping", R"({"type":"ping"})"); }

  std::string advance(const Transcript& transcript, const Progress& progress) override {
    const ChoiceRecord& record = transcript.choices.front();
    // Not sent when the stream opens: its usage needs the cached count, which is known only now.
    if (progress.first) {
      Usage usage = transcript.usage;
      usage.reply_tokens = 0;
      write_message(events_.add("message_start").key("message"), {}, usage);
    }
    for (const Progress::Piece& piece : progress.pieces) {
      const ReplyPart& part = record.parts[piece.part];
      if (piece.opens) {
        if (piece.part > 0) close_block(record, piece.part - 1);
        const ReplyPart empty{.kind = part.kind, .tool = part.tool, .call_index = part.call_index};
        write_block(events_.add("content_block_start").field("index", piece.part).key("content_block"), empty);
      }
      if (piece.text.empty()) continue;
      if (part.kind == Kind::kReasoning) add_delta(piece.part, "thinking_delta", "thinking", piece.text);
      if (part.kind == Kind::kContent) add_delta(piece.part, "text_delta", "text", piece.text);
      if (part.kind == Kind::kCall) add_delta(piece.part, "input_json_delta", "partial_json", piece.text);
    }
    return events_.take();
  }

  std::string end(const Transcript& transcript) override {
    const ChoiceRecord& record = transcript.choices.front();
    if (!record.parts.empty()) close_block(record, record.parts.size() - 1);
    JsonWriter& json = events_.add("message_delta").object("delta");
    write_ending(json, record);
    write_usage(json.end(), transcript.usage);
    events_.add("message_stop");
    return events_.take();
  }

  std::string fail(const Transcript& /*transcript*/, const ApiError& error) override {
    return server_event("error", error_body(error, Dialect::kAnthropic));
  }

 private:
  // Clients drop a thinking block that has no signature. Nothing checks it.
  static constexpr std::string_view kSignature = "unsigned";

  void add_delta(size_t index, std::string_view type, std::string_view name, std::string_view text) {
    events_.add("content_block_delta").field("index", index).object("delta").field("type", type).field(name, text);
  }

  void close_block(const ChoiceRecord& record, size_t index) {
    if (record.parts[index].kind == Kind::kReasoning) add_delta(index, "signature_delta", "signature", kSignature);
    events_.add("content_block_stop").field("index", index);
  }

  void write_block(JsonWriter& json, const ReplyPart& part) const {
    json.object();
    if (part.kind == Kind::kReasoning) {
      json.field("type", "thinking").field("thinking", part.text);
      json.field("signature", part.text.empty() ? "" : kSignature);
    } else if (part.kind == Kind::kContent) {
      json.field("type", "text").field("text", part.text);
    } else {
      json.field("type", "tool_use").field("id", header_.call_id("toolu", 0, part)).field("name", part.tool);
      json.key("input").raw(input_object(part));
    }
    json.end();
  }

  void write_message(JsonWriter& json, const ChoiceRecord& record, const Usage& usage) const {
    json.object().field("id", "msg_" + header_.id).field("type", "message").field("role", "assistant");
    header_.write_origin(json);
    json.array("content");
    for (const ReplyPart& part : record.parts) write_block(json, part);
    write_ending(json.end(), record);
    write_usage(json, usage);
    json.end();
  }

  static void write_ending(JsonWriter& json, const ChoiceRecord& record) {
    json.text_or_null("stop_reason", stop_reason(record.ending));
    json.text_or_null("stop_sequence", record.ending == Ending::kStopString ? record.stop_string : "");
  }

  static void write_usage(JsonWriter& json, const Usage& usage) {
    json.object("usage").field("input_tokens", usage.prompt_tokens - usage.cached_tokens);
    json.field("cache_creation_input_tokens", 0).field("cache_read_input_tokens", usage.cached_tokens);
    json.field("output_tokens", usage.reply_tokens).end();
  }

  ReplyHeader header_;
  TypedEvents events_;
};

}  // namespace

ApiAnswer create_message(const ApiCall& call) {
  Request request = read_settings(call);
  request.max_tokens = call.body["max_tokens"].count_or(request.max_tokens);
  Task task = chat_task(call, read_conversation(call.body), std::move(request));
  task.stop_strings = read_stop_strings(call.body["stop_sequences"]);
  task.writer = std::make_unique<MessageWriter>(call, task);
  return task;
}

ApiAnswer count_message_tokens(const ApiCall& call) {
  const size_t count = prompt_tokens(call, read_conversation(call.body)).size();
  return JsonWriter().object().field("input_tokens", count).finish();
}

}  // namespace lockstep
