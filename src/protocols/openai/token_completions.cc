// POST /inference/v1/generate: vLLM's route for trainers, with token ids in and out.
#include <utility>

#include "protocols/openai/choices_writer.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRequestIdBytes = 1024;

class TokenCompletionWriter : public ChoicesWriter {
 public:
  TokenCompletionWriter(const ApiCall& call, const PreparedRequest& request, bool writes_text)
      : ChoicesWriter(call, request, {"gen", "token_completion", "token_completion"},
                      call.body["sampling_params"].has("logprobs")),
        request_id_(call.body["request_id"].string_or(call.metadata.id)),
        writes_text_(writes_text),
        writes_masks_(request.prompts.front().keep_sampling_mask) {}

 private:
  bool lists_prompt_ids_per_choice() const override { return false; }
  bool lists_token_ids() const override { return true; }

  void write_envelope(JsonWriter& json) const override {
    json.field("request_id", request_id_).field("output_mode", writes_text_ ? "text" : "tokens");
  }

  void write_choice(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress) override {
    const ChoiceRecord& record = transcript.choices[choice];
    if (writes_text_) {
      json.field("text", progress == nullptr ? record.joined(ReplyPart::Kind::kContent) : text_of(*progress));
      write_chat_logprobs(json, record);
    } else {
      write_logprobs(json, record);
    }
    write_sampling_masks(json, record);
    record.stop_token ? json.field("stop_reason", *record.stop_token)
                      : json.text_or_null("stop_reason", record.stop_string);
  }

  static std::string text_of(const Progress& progress) {
    std::string text;
    for (const Progress::Piece& piece : progress.pieces) text += piece.text;
    return text;
  }

  void write_logprobs(JsonWriter& json, const ChoiceRecord& record) const {
    if (!writes_logprobs()) {
      json.null("logprobs");
      return;
    }
    const auto open = [&](TokenLogprob entry, int rank) -> JsonWriter& {
      return json.object().field("token_id", entry.token).field("logprob", entry.logprob).field("rank", rank);
    };
    json.object("logprobs").array("content");
    for (const OutputToken& token : record.tokens) {
      open({token.id, token.logprob}, token.rank).array("top_logprobs");
      for_each_ranked(token, [&](TokenLogprob entry, int rank) { open(entry, rank).end(); });
      json.end().end();
    }
    json.end().end();
  }

  void write_sampling_masks(JsonWriter& json, const ChoiceRecord& record) const {
    if (!writes_masks_) {
      json.null("sampling_mask");
      return;
    }
    json.array("sampling_mask");
    for (const OutputToken& token : record.tokens) {
      json.array();
      for (const TokenId kept : token.sampling_mask) json.value(kept);
      json.end();
    }
    json.end();
  }

  std::string request_id_;
  bool writes_text_;
  bool writes_masks_;
};

// A setting beside `sampling_params` would be dropped.
void refuse_misplaced_settings(const Field& body) {
  const auto refuse = [&](const char* name) {
    if (body.has(name)) body[name].refuse("belongs in sampling_params");
  };
  SamplingOverrides unused;
  for_each_sampling_option([&](const SamplingOption& option, auto& /*value*/) { refuse(option.name); }, unused);
  for (const char* name :
       {"n", "seed", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logit_bias",
        "allowed_token_ids", "bad_words", "structured_outputs", "logprobs", "prompt_logprobs"}) {
    refuse(name);
  }
}

}  // namespace

ApiAnswer create_token_completion(const ApiCall& call) {
  const Field& body = call.body;
  const Field params = body["sampling_params"];
  if (!params.is_object()) params.refuse("must be an object");
  refuse_misplaced_settings(body);
  for (const Field& part : {body, params}) refuse_unsupported(part, RequestKind::kTokenCompletion);
  if (body["request_id"].string_or("").size() > kMaxRequestIdBytes) {
    body["request_id"].refuse("is over {} bytes", kMaxRequestIdBytes);
  }
  const bool writes_text = body["output_mode"] && body["output_mode"].one_of({"tokens", "text"}) == "text";

  GenerationRequest request = read_settings(call, params);
  request.choices = read_choice_count(params);
  request.top_logprobs = static_cast<int>(params["logprobs"].integer_or(0, 0, kMaxTopLogprobs));
  request.ranks = params.has("logprobs");
  request.sampling_mask = true;
  read_prompt_outputs(call, params, request);
  request.response_format = read_response_format(params, {}, {});
  request.input = std::vector<Prompt>{body["token_ids"].token_ids(call.model.engine.vocabulary())};

  const auto make_writer = [writes_text](const PlannedReply& plan, const PreparedRequest& prepared) {
    if (plan.request.score_prompt) check_listed_prompts(plan.call.body["token_ids"], prepared, 1);
    return std::make_unique<TokenCompletionWriter>(plan.call, prepared, writes_text);
  };
  return PlannedReply{call, std::move(request), make_writer};
}

}  // namespace lockstep
