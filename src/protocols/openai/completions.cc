// POST /v1/completions
#include <algorithm>
#include <utility>

#include "protocols/conversation.h"
#include "protocols/openai/choices_writer.h"
#include "protocols/settings.h"
#include "protocols/unsupported_fields.h"

namespace lockstep {
namespace {

constexpr int kDefaultMaxTokens = 16;
constexpr size_t kMaxReplies = 2048;

size_t count_characters(std::string_view bytes) {
  return std::count_if(bytes.begin(), bytes.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

class CompletionWriter : public ChoicesWriter {
 public:
  // `echoes` has each prompt's text, or nothing if prompts are not echoed.
  CompletionWriter(const ApiCall& call, const Task& task, std::vector<std::string> echoes, bool logprobs)
      : ChoicesWriter(call, task, {"cmpl", "text_completion", "text_completion"}),
        echoes_(std::move(echoes)),
        logprobs_(logprobs),
        offsets_(task.requests.size() * task.requests.front().choices) {}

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
      if (logprobs_) entries = prompt_entries(transcript.prompts[record.prompt], text);
      offsets_[choice] = count_characters(text);
    }
    if (progress == nullptr) {
      text += record.joined(ReplyPart::Kind::kContent);
    } else {
      for (const Progress::Piece& piece : progress->pieces) text += piece.text;
    }
    json.field("text", text);
    if (!logprobs_) {
      json.null("logprobs");
      return;
    }
    for (const OutputToken& token : record.tokens) {
      entries.push_back({token.id, &token, offsets_[choice]});
      if (!tokenizer().is_special(token.id)) offsets_[choice] += count_characters(tokenizer().token_bytes(token.id));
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
    std::vector<std::string> labels;
    const auto add = [&](TokenLogprob rival) {
      std::string label = token_label(rival.token);
      if (std::find(labels.begin(), labels.end(), label) != labels.end()) return;
      json.field(label, rival.logprob);
      labels.push_back(std::move(label));
    };
    json.object();
    for (const TokenLogprob& rival : token.top) add(rival);
    add({token.id, token.logprob});
    return json.end();
  }

  std::vector<std::string> echoes_;
  bool logprobs_;
  std::vector<size_t> offsets_;  // per choice, of its next token
};

// A prompt is a string or a list of ids, and the field holds one prompt or a list of them.
std::vector<Field> read_prompts(const Field& field, int choices) {
  if (field.is_string() || field.starts_with_number()) return {field};
  if (!field.is_array() || !field.is_set()) field.refuse("must be a string, token ids, or a non-empty list of either");
  return field.items(kMaxReplies / choices);
}

std::vector<TokenId> read_prompt_tokens(const ApiCall& call, const Field& prompt, bool add_special) {
  const Tokenizer& tokenizer = call.model.tokenizer;
  if (!prompt.is_string()) return prompt.token_ids(call.model.engine.vocabulary());
  std::vector<TokenId> tokens =
      tokenizer.encode(prompt.string(), {.add_special = add_special, .context = call.model.engine.context()});
  // An empty prompt asks for the start of a new document.
  const std::optional<TokenId> start = tokenizer.info().bos ? tokenizer.info().bos : tokenizer.info().eos;
  if (tokens.empty() && start) tokens.push_back(*start);
  return tokens;
}

void constrain(const ApiCall& call, Request& request) {
  ClientChat wanted;
  read_reply_format(call.body["response_format"], call.body["response_format"]["json_schema"], wanted);
  set_grammar(call, reply_grammar(call.model, wanted, {}), request);
}

}  // namespace

ApiAnswer create_completion(const ApiCall& call) {
  const Field& body = call.body;
  refuse_unsupported(body, RequestKind::kCompletion);
  const Field logprobs = body["logprobs"].is_among("[false]") ? Field() : body["logprobs"];
  const bool add_special = body["add_special_tokens"].boolean_or(true);
  const bool echo = body["echo"].boolean_or(false);
  const bool token_ids = body["return_token_ids"].boolean_or(false);
  Request request = read_settings(call);
  request.choices = read_choice_count(body);
  request.max_tokens = length_limit(body).limit_or(kDefaultMaxTokens);
  request.top_logprobs = static_cast<int>(logprobs.integer_or(0, 0, kMaxTopLogprobs));
  request.score_prompt = echo && logprobs;
  constrain(call, request);

  Task task{.stop_strings = read_stop_strings(body),
            .stream = body["stream"].boolean_or(false),
            .keep_tokens = logprobs || token_ids};
  std::vector<std::string> echoes;
  size_t echoed_entries = 0;
  for (const Field& prompt : read_prompts(body["prompt"], request.choices)) {
    request.prompt = read_prompt_tokens(call, prompt, add_special);
    validate(request, call.model.engine.vocabulary(), call.model.engine.context());
    if (echo || token_ids) echoed_entries += request.prompt.size() * request.choices * (1 + request.top_logprobs);
    if (echoed_entries > kMaxTokenEntries) {
      body["prompt"].refuse(
          fmt::format("is too long to echo: the limit for tokens x n x (logprobs + 1) is {}", kMaxTokenEntries));
    }
    if (echo) echoes.push_back(prompt.is_string() ? prompt.string() : call.model.tokenizer.decode(request.prompt));
    task.requests.push_back(request);
  }
  task.writer = std::make_unique<CompletionWriter>(call, task, std::move(echoes), static_cast<bool>(logprobs));
  return task;
}

}  // namespace lockstep
