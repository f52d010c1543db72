#include "protocols/openai/choices_writer.h"

#include "base/utf8.h"
#include "protocols/openai/routed_experts.h"

namespace lockstep {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

void write_usage(JsonWriter& json, const Usage& usage) {
  json.object("usage").field("prompt_tokens", usage.prompt_tokens).field("completion_tokens", usage.reply_tokens);
  json.field("total_tokens", usage.prompt_tokens + usage.reply_tokens);
  json.object("prompt_tokens_details").field("cached_tokens", usage.cached_tokens).end();
  json.object("completion_tokens_details").field("reasoning_tokens", usage.reasoning_tokens).end().end();
}

}  // namespace

ChoicesWriter::ChoicesWriter(const ApiCall& call, const PreparedRequest& request, const Names& names, bool logprobs)
    : ReplyWriter(call, request),
      names_(names),
      logprobs_(logprobs),
      include_usage_(call.body["stream_options"]["include_usage"].boolean_or(false)),
      running_usage_(include_usage_ && call.body["stream_options"]["continuous_usage_stats"].boolean_or(false)),
      token_ids_(call.body["return_token_ids"].boolean_or(false)),
      labels_by_id_(call.body["return_tokens_as_token_ids"].boolean_or(false)),
      prompt_logprobs_(request.prompts.front().prompt_top_logprobs.has_value()),
      routing_(request.prompts.front().routed_experts_from ? &call.model.engine.routing() : nullptr) {}

KeptTokens ChoicesWriter::kept_tokens(bool stream) const {
  if (!logprobs_ && !lists_token_ids() && !prompt_logprobs_) return KeptTokens::kNone;
  return stream ? KeptTokens::kLatest : KeptTokens::kAll;
}

JsonWriter ChoicesWriter::open_envelope(std::string_view object, const Transcript& transcript) const {
  JsonWriter json;
  json.object().field("id", fmt::format("{}-{}", names_.id_prefix, metadata().id));
  json.field("object", object).field("created", metadata().created);
  write_origin(json, transcript.weights);
  write_envelope(json);
  return json;
}

void ChoicesWriter::write_entry(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress) {
  const ChoiceRecord& record = transcript.choices[choice];
  json.object().field("index", choice);
  write_choice(json, transcript, choice, progress);
  if (lists_prompt_ids_per_choice() && (progress == nullptr || progress->first)) {
    write_prompt(json, transcript.prompts[record.prompt]);
  }
  if (routing_ != nullptr && record.ending != Ending::kNone) {
    json.field("routed_experts", routed_experts_as_npy(record.routed_experts, *routing_));
  }
  if (lists_token_ids()) {
    json.array("token_ids");
    for (const OutputToken& token : record.tokens) json.value(token.id);
    json.end();
  }
  write_weight_versions(json, record);
  json.text_or_null("finish_reason", finish_reason(record.ending)).end();
}

std::string ChoicesWriter::whole(const Transcript& transcript) {
  JsonWriter json = open_envelope(names_.whole_object, transcript);
  if (!lists_prompt_ids_per_choice()) write_prompt(json, transcript.prompts.front());
  json.array("choices");
  for (int choice = 0; choice < std::ssize(transcript.choices); ++choice)
    write_entry(json, transcript, choice, nullptr);
  write_usage(json.end(), transcript.usage);
  return json.finish();
}

std::string ChoicesWriter::advance(const Transcript& transcript, const Progress& progress) {
  const ChoiceRecord& record = transcript.choices[progress.choice];
  // The first token always makes a chunk, even with no text yet: benchmarks time it.
  if (!progress.first && progress.pieces.empty() && record.tokens.empty() && record.ending == Ending::kNone) return {};
  JsonWriter json = open_envelope(names_.chunk_object, transcript);
  if (!lists_prompt_ids_per_choice() && progress.first && progress.choice == 0) {
    write_prompt(json, transcript.prompts.front());
  }
  write_entry(json.array("choices"), transcript, progress.choice, &progress);
  if (running_usage_) write_usage(json.end(), transcript.usage);
  return server_event(json.finish());
}

std::string ChoicesWriter::end(const Transcript& transcript) {
  if (!include_usage_) return std::string(kDone);
  JsonWriter json = open_envelope(names_.chunk_object, transcript);
  write_usage(json.array("choices").end(), transcript.usage);
  return server_event(json.finish()).append(kDone);
}

std::string ChoicesWriter::fail(const Transcript& /*transcript*/, const ApiError& error) {
  return server_event(error_body(error, Dialect::kOpenAi)).append(kDone);
}

std::string ChoicesWriter::token_label(TokenId token) const {
  const std::string_view bytes = tokenizer().token_bytes(token);
  if (labels_by_id_ || bytes.empty()) return fmt::format("token_id:{}", token);
  if (is_valid_utf8(bytes)) return std::string(bytes);
  std::string label = "bytes:";
  for (const char byte : bytes) label += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
  return label;
}

JsonWriter& ChoicesWriter::open_token(JsonWriter& json, TokenLogprob token) const {
  json.object().field("token", token_label(token.token)).field("logprob", token.logprob).array("bytes");
  for (const char byte : tokenizer().token_bytes(token.token)) json.value(static_cast<unsigned char>(byte));
  return json.end();
}

void ChoicesWriter::write_chat_logprobs(JsonWriter& json, const ChoiceRecord& record) const {
  if (!logprobs_) {
    json.null("logprobs");
    return;
  }
  json.object("logprobs").array("content");
  for (const OutputToken& token : record.tokens) {
    open_token(json, {token.id, token.logprob}).array("top_logprobs");
    for (const TokenLogprob& rival : token.top) open_token(json, rival).end();
    json.end().end();
  }
  json.end().end();
}

void ChoicesWriter::write_prompt(JsonWriter& json, const PromptRecord& prompt) const {
  if (token_ids_) json.list("prompt_token_ids", prompt.tokens);
  if (!prompt_logprobs_) return;
  json.array("prompt_logprobs").null();
  for (const OutputToken& score : prompt.scores) {
    json.object();
    for_each_ranked(score, [&](TokenLogprob entry, int rank) {
      json.object(std::to_string(entry.token)).field("logprob", entry.logprob).field("rank", rank);
      json.field("decoded_token", tokenizer().token_bytes(entry.token)).end();
    });
    json.end();
  }
  json.end();
}

void read_prompt_outputs(const ApiCall& call, const Field& body, GenerationRequest& request) {
  request.routed_experts_from = body["routed_experts_prompt_start"].count_or(0);
  const Field count = body["prompt_logprobs"];
  if (!count || count.is_among("[false]")) return;
  if (call.body["stream"].boolean_or(false)) count.refuse("cannot be streamed");
  request.prompt_top_logprobs = static_cast<int>(count.integer_or(0, 0, kMaxTopLogprobs));
  request.score_prompt = request.ranks = true;
}

void check_listed_prompts(const Field& field, const PreparedRequest& request, int copies) {
  size_t entries = 0;
  for (const Request& each : request.prompts) entries += each.prompt.size() * copies * (1 + each.prompt_top());
  if (entries <= kMaxTokenEntries) return;
  field.refuse("is too long to echo: the limit for tokens x n x (logprobs + 1) is {}", kMaxTokenEntries);
}

int read_choice_count(const Field& body) {
  const int64_t choices = Field::one_of_aliases({body["n"], body["n_cmpl"]}).integer_or(1, 1, kMaxChoices);
  if (body["best_of"].integer_or(1, 1) > choices) body["best_of"].refuse("above n is not supported");
  return static_cast<int>(choices);
}

}  // namespace lockstep
