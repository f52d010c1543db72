#include "protocols/openai/responses_writer.h"

#include <optional>
#include <utility>

#include "protocols/openai/response_store.h"

namespace lockstep {
namespace {

using Kind = ReplyPart::Kind;

// The request's settings, which a response repeats, as members of an object.
std::string repeated_settings(const ApiCall& call, const SamplingSettings& sampling) {
  const Field& body = call.body;
  JsonWriter json;
  json.field("temperature", sampling.temperature).field("top_p", sampling.top_p).field("store", is_stored(call));
  json.field("parallel_tool_calls", body["parallel_tool_calls"].boolean_or(true));
  json.key("tool_choice").raw(body["tool_choice"] ? body["tool_choice"].dump() : "\"auto\"");
  json.field("truncation", body["truncation"].string_or("disabled"));
  json.key("tools").raw(body["tools"] ? body["tools"].dump() : "[]");
  json.key("text").raw(body["text"] ? body["text"].dump() : R"({"format":{"type":"text"}})");
  for (const std::string_view name :
       {"instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"}) {
    json.key(name).raw(body[name].dump());
  }
  return json.finish();
}

bool wants_summary(const Field& reasoning) {
  return Field::one_of_aliases({reasoning["summary"], reasoning["generate_summary"]}).string_or("none") != "none";
}

class ResponsesWriter : public ReplyWriter {
 public:
  ResponsesWriter(const ApiCall& call, const PreparedRequest& request, ClientTools tools, std::string input)
      : ReplyWriter(call, request),
        tools_(std::move(tools)),
        settings_(repeated_settings(call, request.prompts.front().sampling)),
        summarize_(wants_summary(call.body["reasoning"])) {
    if (!is_stored(call)) return;
    kept_ = {"resp_" + call.metadata.id, call.body["previous_response_id"].string_or(""), std::move(input)};
  }

  std::string whole(const Transcript& transcript) override {
    JsonWriter json;
    write_response(json, final_status(transcript), &transcript, nullptr);
    std::string response = json.finish();
    if (kept_) {
      kept_->response = response;
      metadata().responses->add(metadata().tenant, *std::exchange(kept_, std::nullopt));
    }
    return response;
  }

  std::string begin() override {
    for (const std::string_view type : {"response.created", "response.in_progress"}) {
      write_response(add_event(type).key("response"), "in_progress", nullptr, nullptr);
    }
    return events_.take();
  }

  std::string advance(const Transcript& transcript, const Progress& progress) override {
    const std::vector<ReplyPart>& parts = transcript.choices.front().parts;
    for (const Progress::Piece& piece : progress.pieces) {
      if (piece.opens && piece.part > 0) close_item(parts[piece.part - 1], piece.part - 1);
      if (piece.opens) open_item(parts[piece.part], piece.part);
      if (!piece.text.empty()) add_delta(parts[piece.part], piece.part, piece.text);
    }
    return events_.take();
  }

  std::string end(const Transcript& transcript) override {
    const std::vector<ReplyPart>& parts = transcript.choices.front().parts;
    if (!parts.empty()) close_item(parts.back(), parts.size() - 1);
    add_event("response." + final_status(transcript)).key("response").raw(whole(transcript));
    return events_.take();
  }

  std::string fail(const Transcript& transcript, const ApiError& error) override {
    write_response(add_event("response.failed").key("response"), "failed", &transcript, &error);
    return events_.take();
  }

 private:
  static std::string final_status(const Transcript& transcript) {
    const Ending ending = transcript.choices.front().ending;
    return ending == Ending::kLength || ending == Ending::kAborted ? "incomplete" : "completed";
  }

  ClientTool tool_of(const ReplyPart& call) const {
    const auto found = tools_.find(call.tool);
    return found == tools_.end() ? ClientTool{.name = call.tool} : found->second;
  }

  static std::string freeform_input(const ReplyPart& call) {
    return string_member(call.text, "input").value_or(call.text);
  }

  std::string item_id(const ReplyPart& part, size_t index) const {
    const std::string_view text_prefix = part.kind == Kind::kReasoning ? "rs" : "msg";
    return fmt::format("{}_{}_{}", part.kind == Kind::kCall ? "fc" : text_prefix, metadata().id, index);
  }

  JsonWriter& add_event(std::string_view type) { return events_.add(type).field("sequence_number", sequence_++); }

  JsonWriter& add_item_event(std::string_view type, const ReplyPart& part, size_t index) {
    JsonWriter& json = add_event(type).field("item_id", item_id(part, index)).field("output_index", index);
    if (part.kind == Kind::kCall) return json;
    return json.field(type.starts_with("response.reasoning_summary") ? "summary_index" : "content_index", 0);
  }

  static void write_text(JsonWriter& json, std::string_view type, std::string_view text) {
    json.object().field("type", type).field("text", text);
    if (type == "output_text") json.array("annotations").end().array("logprobs").end();
    json.end();
  }

  // The events that open or close an item's text.
  void add_part_events(std::string_view stage, const ReplyPart& part, size_t index, std::string_view text) {
    const bool reasons = part.kind == Kind::kReasoning;
    write_text(add_item_event(fmt::format("response.content_part.{}", stage), part, index).key("part"),
               reasons ? "reasoning_text" : "output_text", text);
    if (reasons && summarize_) {
      write_text(add_item_event(fmt::format("response.reasoning_summary_part.{}", stage), part, index).key("part"),
                 "summary_text", text);
    }
  }

  // `stage` is "delta" or "done", and `name` the field that holds the text.
  void add_text_events(std::string_view stage, std::string_view name, const ReplyPart& part, size_t index,
                       std::string_view text) {
    const auto add = [&](std::string_view subject) -> JsonWriter& {
      return add_item_event(fmt::format("response.{}.{}", subject, stage), part, index).field(name, text);
    };
    if (part.kind == Kind::kContent) {
      add("output_text").array("logprobs");
      return;
    }
    add("reasoning_text");
    if (summarize_) add("reasoning_summary_text");
  }

  void open_item(const ReplyPart& part, size_t index) {
    write_item(add_event("response.output_item.added").field("output_index", index).key("item"), part, index, false);
    if (part.kind != Kind::kCall) add_part_events("added", part, index, "");
  }

  void add_delta(const ReplyPart& part, size_t index, std::string_view text) {
    if (part.kind != Kind::kCall) {
      add_text_events("delta", "delta", part, index, text);
    } else if (tool_of(part).kind == ClientTool::Kind::kFunction) {
      add_item_event("response.function_call_arguments.delta", part, index).field("delta", text);
    }
  }

  void close_item(const ReplyPart& part, size_t index) {
    if (part.kind != Kind::kCall) {
      add_text_events("done", "text", part, index, part.text);
      add_part_events("done", part, index, part.text);
    } else if (const ClientTool tool = tool_of(part); tool.kind == ClientTool::Kind::kCustom) {
      const std::string input = freeform_input(part);
      add_item_event("response.custom_tool_call_input.delta", part, index).field("delta", input);
      add_item_event("response.custom_tool_call_input.done", part, index).field("input", input);
    } else if (tool.kind == ClientTool::Kind::kFunction) {
      add_item_event("response.function_call_arguments.done", part, index)
          .field("name", tool.name)
          .field("arguments", part.text);
    }
    write_item(add_event("response.output_item.done").field("output_index", index).key("item"), part, index, true);
  }

  void write_item(JsonWriter& json, const ReplyPart& part, size_t index, bool done) const {
    const std::string_view status = part.cut_off ? "incomplete" : "completed";
    json.object().field("id", item_id(part, index)).field("status", done ? status : "in_progress");
    if (part.kind == Kind::kCall) {
      write_call(json, part, done);
    } else if (part.kind == Kind::kContent) {
      json.field("type", "message").field("role", "assistant").array("content");
      if (done) write_text(json, "output_text", part.text);
      json.end();
    } else {
      // There is no summarizer, so a client that asks for a summary is shown the reasoning itself.
      json.field("type", "reasoning").array("summary");
      if (done && summarize_) write_text(json, "summary_text", part.text);
      json.end().array("content");
      if (done) write_text(json, "reasoning_text", part.text);
      json.end();
    }
    json.end();
  }

  void write_call(JsonWriter& json, const ReplyPart& call, bool done) const {
    const ClientTool tool = tool_of(call);
    json.field("call_id", call_id("call", 0, call));
    if (tool.kind == ClientTool::Kind::kSearch) {
      json.field("type", "tool_search_call").field("execution", "client");
      json.key("arguments").raw(compact_json_object(done ? call.text : "").value_or("{}"));
      return;
    }
    json.field("name", tool.name);
    if (!tool.space.empty()) json.field("namespace", tool.space);
    if (tool.kind == ClientTool::Kind::kCustom) {
      json.field("type", "custom_tool_call").field("input", done ? freeform_input(call) : "");
    } else {
      json.field("type", "function_call").field("arguments", done ? call.text : "");
    }
  }

  void write_response(JsonWriter& json, std::string_view status, const Transcript* transcript,
                      const ApiError* error) const {
    json.object()
        .field("id", "resp_" + metadata().id)
        .field("object", "response")
        .field("created_at", metadata().created);
    write_origin(json, transcript == nullptr ? nullptr : transcript->weights);
    if (transcript != nullptr) write_weight_versions(json, transcript->choices.front());
    json.field("status", status).raw(settings_).key("error");
    if (error == nullptr) {
      json.null();
    } else {
      // Clients retry unless they find this code.
      const std::string_view code = error->status == 400 ? "invalid_prompt" : "server_error";
      json.object().field("code", code).field("message", error->what()).end();
    }
    json.key("incomplete_details");
    if (transcript != nullptr && status == "incomplete") {
      const bool is_aborted = transcript->choices.front().ending == Ending::kAborted;
      json.object().field("reason", is_aborted ? "abort" : "max_output_tokens").end();
    } else {
      json.null();
    }
    json.array("output");
    if (transcript == nullptr) {
      json.end().null("usage").end();
      return;
    }
    const std::vector<ReplyPart>& parts = transcript->choices.front().parts;
    for (size_t index = 0; index < parts.size(); ++index) write_item(json, parts[index], index, true);
    const Usage& usage = transcript->usage;
    json.end().object("usage").field("input_tokens", usage.prompt_tokens).field("output_tokens", usage.reply_tokens);
    json.field("total_tokens", usage.prompt_tokens + usage.reply_tokens);
    json.object("input_tokens_details")
        .field("cached_tokens", usage.cached_tokens)
        .field("cache_write_tokens", 0)
        .end();
    json.object("output_tokens_details").field("reasoning_tokens", usage.reasoning_tokens).end().end().end();
  }

  ClientTools tools_;
  std::string settings_;
  bool summarize_;
  std::optional<StoredResponse> kept_;  // until it is complete
  TypedEvents events_;
  int sequence_ = 0;
};

}  // namespace

bool is_stored(const ApiCall& call) {
  return call.body["store"].boolean_or(true) && call.metadata.responses != nullptr;
}

std::unique_ptr<ReplyWriter> make_responses_writer(const ApiCall& call, const PreparedRequest& request,
                                                   ClientTools tools, std::string input) {
  return std::make_unique<ResponsesWriter>(call, request, std::move(tools), std::move(input));
}

}  // namespace lockstep
