#include "protocols/openai/choices_writer.h"

#include "base/utf8.h"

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
      labels_by_id_(call.body["return_tokens_as_token_ids"].boolean_or(false)) {}

KeptTokens ChoicesWriter::kept_tokens(bool stream) const {
  if (!logprobs_ && !token_ids_) return KeptTokens::kNone;
  return stream ? KeptTokens::kLatest : KeptTokens::kAll;
}

JsonWriter ChoicesWriter::open_envelope(std::string_view object) const {
  JsonWriter json;
  json.object().field("id", fmt::format("{}-{}", names_.id_prefix, metadata().id));
  json.field("object", object).field("created", metadata().created);
  write_origin(json);
  return json;
}

void ChoicesWriter::write_entry(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress) {
  const ChoiceRecord& record = transcript.choices[choice];
  json.object().field("index", choice);
  write_choice(json, transcript, choice, progress);
  if (token_ids_) {
    if (lists_prompt_ids_per_choice() && (progress == nullptr || progress->first)) {
      json.list("prompt_token_ids", transcript.prompts[record.prompt].tokens);
    }
    json.array("token_ids");
    for (const OutputToken& token : record.tokens) json.value(token.id);
    json.end();
  }
  json.text_or_null("finish_reason", finish_reason(record.ending)).end();
}

std::string ChoicesWriter::whole(const Transcript& transcript) {
  JsonWriter json = open_envelope(names_.whole_object);
  if (token_ids_ && !lists_prompt_ids_per_choice()) json.list("prompt_token_ids", transcript.prompts.front().tokens);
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
  JsonWriter json = open_envelope(names_.chunk_object);
  if (token_ids_ && !lists_prompt_ids_per_choice() && progress.first && progress.choice == 0) {
    json.list("prompt_token_ids", transcript.prompts.front().tokens);
  }
  write_entry(json.array("choices"), transcript, progress.choice, &progress);
  if (running_usage_) write_usage(json.end(), transcript.usage);
  return server_event(json.finish());
}

std::string ChoicesWriter::end(const Transcript& transcript) {
  if (!include_usage_) return std::string(kDone);
  JsonWriter json = open_envelope(names_.chunk_object);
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

int read_choice_count(const Field& body) {
  const int64_t choices = Field::one_of_aliases({body["n"], body["n_cmpl"]}).integer_or(1, 1, kMaxChoices);
  if (body["best_of"].integer_or(1, 1) > choices) body["best_of"].refuse("above n is not supported");
  return static_cast<int>(choices);
}

}  // namespace lockstep
