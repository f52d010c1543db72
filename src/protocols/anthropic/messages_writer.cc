// The replies of /v1/messages.
#include "protocols/routes.h"

namespace lockstep {
namespace {

using Kind = ReplyPart::Kind;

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
    case Ending::kAborted:
      return "pause_turn";
    default:
      return "";
  }
}

// An unstreamed input must be an object, even if the reply was cut off inside it.
std::string_view input_object(const ReplyPart& call) {
  return call.cut_off || call.text.empty() ? std::string_view("{}") : call.text;
}

class MessageWriter : public ReplyWriter {
 public:
  using ReplyWriter::ReplyWriter;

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
      json.field("type", "tool_use").field("id", call_id("toolu", 0, part)).field("name", part.tool);
      json.key("input").raw(input_object(part));
    }
    json.end();
  }

  void write_message(JsonWriter& json, const ChoiceRecord& record, const Usage& usage) const {
    json.object().field("id", "msg_" + metadata().id).field("type", "message").field("role", "assistant");
    write_origin(json, record.weight_versions.empty() ? nullptr : record.weight_versions.back().weights);
    json.array("content");
    for (const ReplyPart& part : record.parts) write_block(json, part);
    write_ending(json.end(), record);
    write_usage(json, usage);
    json.end();
  }

  void write_ending(JsonWriter& json, const ChoiceRecord& record) const {
    write_weight_versions(json, record);
    json.text_or_null("stop_reason", stop_reason(record.ending));
    json.text_or_null("stop_sequence", record.ending == Ending::kStopString ? record.stop_string : "");
  }

  static void write_usage(JsonWriter& json, const Usage& usage) {
    json.object("usage").field("input_tokens", usage.prompt_tokens - usage.cached_tokens);
    json.field("cache_creation_input_tokens", 0).field("cache_read_input_tokens", usage.cached_tokens);
    json.field("output_tokens", usage.reply_tokens).end();
  }

  TypedEvents events_;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_messages_writer(const ApiCall& call, const PreparedRequest& request) {
  return std::make_unique<MessageWriter>(call, request);
}

}  // namespace lockstep
