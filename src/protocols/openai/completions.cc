// POST /v1/completions
#include <algorithm>
#include <unordered_set>
#include <utility>

#include "generate/generation.h"
#include "protocols/openai/choices_writer.h"
#include "protocols/routes.h"
#include "text/infill.h"

namespace lockstep {
namespace {

constexpr size_t kMaxReplies = 2048;

size_t count_characters(std::string_view bytes) {
  return std::count_if(bytes.begin(), bytes.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

class CompletionWriter : public ChoicesWriter {
 public:
  // `echoes` has each prompt's text, or nothing if prompts are not echoed.
  CompletionWriter(const ApiCall& call, const PreparedRequest& request, std::vector<std::string> echoes, bool logprobs)
      : ChoicesWriter(call, request, {"cmpl", "text_completion", "text_completion"}, logprobs),
        echoes_(std::move(echoes)),
        offsets_(request.sequences()),
        shows_control_tokens_(request.format.shows_control_tokens) {}

 private:
  struct Entry {
    TokenId token;
    const OutputToken* score;  // null for a prompt's first token
    size_t offset;             // in characters of the choice's text
  };

  bool lists_prompt_ids_per_choice() const override { return true; }

  void write_choice(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress) override {
    const ChoiceRecord& record = transcript.choices[choice];
    std::string text;
    std::vector<Entry> entries;
    if (!echoes_.empty() && (progress == nullptr || progress->first)) {
      text = echoes_[record.prompt];
      if (writes_logprobs()) entries = prompt_entries(transcript.prompts[record.prompt], text);
      offsets_[choice] = count_characters(text);
    }
    if (progress == nullptr) {
      text += record.joined(ReplyPart::Kind::kContent);
    } else {
      for (const Progress::Piece& piece : progress->pieces) text += piece.text;
    }
    json.field("text", text);
    if (!writes_logprobs()) {
      json.null("logprobs");
      return;
    }
    for (const OutputToken& token : record.tokens) {
      entries.push_back({token.id, &token, offsets_[choice]});
      if (tokenizer().is_special(token.id) && !shows_control_tokens_) continue;
      offsets_[choice] += count_characters(tokenizer().token_bytes(token.id));
    }
    write_logprobs(json, entries);
  }

  std::vector<Entry> prompt_entries(const PromptRecord& prompt, std::string_view text) const {
    std::vector<Entry> entries;
    size_t offset = 0;
    for (const TokenId token : prompt.tokens) {
      const size_t index = entries.size();
      entries.push_back({token, index == 0 ? nullptr : &prompt.scores.at(index - 1), offset});
      // The tokenizer may have added a BOS token or a leading space that the text lacks.
      std::string_view bytes = tokenizer().token_bytes(token);
      if (!text.starts_with(bytes) && tokenizer().is_special(token)) continue;
      if (!text.starts_with(bytes) && bytes.starts_with(' ')) bytes.remove_prefix(1);
      const std::string_view covered = text.substr(0, bytes.size());
      offset += count_characters(covered);
      text.remove_prefix(covered.size());
    }
    return entries;
  }

  void write_logprobs(JsonWriter& json, const std::vector<Entry>& entries) const {
    json.object("logprobs").array("tokens");
    for (const Entry& entry : entries) json.value(token_label(entry.token));
    json.end().array("token_logprobs");
    for (const Entry& entry : entries) entry.score == nullptr ? json.null() : json.value(entry.score->logprob);
    json.end().array("top_logprobs");
    for (const Entry& entry : entries) entry.score == nullptr ? json.null() : write_rivals(json, *entry.score);
    json.end().array("text_offset");
    for (const Entry& entry : entries) json.value(entry.offset);
    json.end().end();
  }

  // The best tokens and the chosen one. Of two tokens with one spelling, the likelier has the key.
  JsonWriter& write_rivals(JsonWriter& json, const OutputToken& token) const {
    std::unordered_set<std::string> labels;
    const auto add = [&](TokenLogprob rival) {
      const auto [label, is_new] = labels.insert(token_label(rival.token));
      if (is_new) json.field(*label, rival.logprob);
    };
    json.object();
    for (const TokenLogprob& rival : token.top) add(rival);
    add({token.id, token.logprob});
    return json.end();
  }

  std::vector<std::string> echoes_;
  std::vector<size_t> offsets_;  // per choice, of its next token
  bool shows_control_tokens_;
};

Prompt read_prompt(const ApiCall& call, const Field& field, bool add_special) {
  if (field.is_string()) return TextPrompt{field.string(), add_special};
  return field.token_ids(call.model.engine.vocabulary());
}

// A prompt is a string or a list of ids, and the field holds one prompt or a list of them.
std::vector<Prompt> read_prompts(const ApiCall& call, int choices) {
  const Field field = call.body["prompt"];
  const bool add_special = call.body["add_special_tokens"].boolean_or(true);
  const bool is_single = field.is_string() || field.starts_with_number();
  if (!is_single && !(field.is_array() && field.is_set())) {
    field.refuse("must be a string, token ids, or a non-empty list of either");
  }
  std::vector<Prompt> prompts;
  for (const Field& item : is_single ? std::vector{field} : field.items(kMaxReplies / choices)) {
    prompts.push_back(read_prompt(call, item, add_special));
  }
  return prompts;
}

// Makes each prompt the text before a gap, and `suffix` the text after it.
void frame_gap(const ApiCall& call, const Field& suffix, GenerationRequest& request) {
  if (call.body["echo"].is_set()) suffix.refuse("cannot be combined with echo");
  const std::optional<Infill> infill = Infill::of(call.model.tokenizer);
  if (!infill) suffix.refuse("is not supported by this model, which has no tokens for fill-in-the-middle");
  for (Prompt& prompt : std::get<std::vector<Prompt>>(request.input)) {
    const auto* prefix = std::get_if<TextPrompt>(&prompt);
    if (prefix == nullptr) suffix.refuse("needs a prompt of text, not of token ids");
    prompt = infill->prompt(prefix->text, suffix.string(), call.model.engine.context());
    // Before the next prompt takes another copy of the suffix.
    call.model.engine.validate({.prompt = std::get<std::vector<TokenId>>(prompt)});
  }
  if (request.ignore_eos) return;
  for (const TokenId token : infill->stop_tokens()) request.stop_tokens.push_back(token);
}

std::vector<std::string> texts_of(const std::vector<Prompt>& prompts, const Tokenizer& tokenizer) {
  std::vector<std::string> texts;
  for (const Prompt& prompt : prompts) {
    const auto* given = std::get_if<TextPrompt>(&prompt);
    texts.push_back(given != nullptr ? given->text : tokenizer.decode(std::get<std::vector<TokenId>>(prompt)));
  }
  return texts;
}

}  // namespace

ApiAnswer create_completion(const ApiCall& call) {
  const Field& body = call.body;
  refuse_unsupported(body, RequestKind::kCompletion);
  const Field logprobs = body["logprobs"].is_among("[false]") ? Field() : body["logprobs"];
  const bool echo = body["echo"].boolean_or(false);
  GenerationRequest request = read_settings(call);
  request.choices = read_choice_count(body);
  request.max_tokens = request.max_tokens.value_or(kDefaultCompletionTokens);
  request.top_logprobs = static_cast<int>(logprobs.integer_or(0, 0, kMaxTopLogprobs));
  request.score_prompt = echo && logprobs;
  read_prompt_outputs(call, body, request);
  request.response_format = read_response_format(body, body["response_format"], body["response_format"]["json_schema"]);
  request.input = read_prompts(call, request.choices);
  if (body["suffix"].is_set()) frame_gap(call, body["suffix"], request);

  const auto make_writer = [echo, logprobs](const PlannedReply& plan, const PreparedRequest& prepared) {
    const Field& fields = plan.call.body;
    if (fields["return_token_ids"].boolean_or(false) || echo || plan.request.score_prompt) {
      check_listed_prompts(fields["prompt"], prepared, prepared.choices_per_prompt());
    }
    const auto& prompts = std::get<std::vector<Prompt>>(plan.request.input);
    std::vector<std::string> echoes = echo ? texts_of(prompts, plan.call.model.tokenizer) : std::vector<std::string>();
    return std::make_unique<CompletionWriter>(plan.call, prepared, std::move(echoes), static_cast<bool>(logprobs));
  };
  return PlannedReply{call, std::move(request), make_writer};
}

}  // namespace lockstep
