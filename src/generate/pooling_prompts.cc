// What the model reads for each input of a pooling request.
#include <algorithm>
#include <utility>

#include "base/context_overflow.h"
#include "base/error.h"
#include "generate/pooling.h"
#include "text/marked_text.h"

namespace lockstep {
namespace {

using Head = Pooling::Head;
using Tokens = std::vector<TokenId>;

// Qwen3-Reranker was trained on exactly this prompt.
constexpr std::string_view kQwenOpening =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    "provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n";
constexpr std::string_view kQwenClosing = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
constexpr std::string_view kQwenInstruction =
    "Given a web search query, retrieve relevant passages that answer the query";

bool has_qwen_tokens(const Tokenizer& tokenizer) {
  return tokenizer.find_added("<|im_start|>") && tokenizer.find_added("<think>");
}

Tokens yes_and_no(const ServedModel& model) {
  if (!model.chat_template.takes_pairs() && !has_qwen_tokens(model.tokenizer)) {
    fail<UsageError>(
        "this model cannot rerank: its chat template has no query and document roles, and it lacks the "
        "control tokens of Qwen3-Reranker's prompt");
  }
  if (const auto named = model.pooling.yes_no) return {named->first, named->second};
  Tokens answers;
  for (const char* word : {"yes", "no"}) {
    const Tokens tokens = model.tokenizer.encode(word, {.add_special = false});
    if (tokens.size() != 1) fail<UsageError>("this model cannot rerank: \"{}\" is not one of its tokens", word);
    answers.push_back(tokens[0]);
  }
  return answers;
}

void check_task(const ServedModel& model, const PoolingOutput& output) {
  const Pooling& pooling = model.pooling;
  if (output.task == PoolingTask::kEmbed && pooling.head != Head::kNone) {
    fail<UsageError>("embeddings need an embedding model, but this is {}", pooling.summary());
  }
  if (output.task == PoolingTask::kClassify && pooling.head != Head::kClassifier) {
    fail<UsageError>("classifying needs a ...ForSequenceClassification model, but this is {}", pooling.summary());
  }
  if (output.task == PoolingTask::kRerank && pooling.labels.size() > 1) {
    fail<UsageError>("reranking needs one score for a document, but this is {}", pooling.summary());
  }
  if (output.dimensions < 0 || output.dimensions > model.hidden) {
    fail<UsageError>("dimensions must be between 1 and {}, not {}", model.hidden, output.dimensions);
  }
}

class PromptMaker {
 public:
  PromptMaker(const ServedModel& model, const PoolingRequest& request)
      : model_(model),
        request_(request),
        context_(model.engine.context()),
        limit_(request.truncate_to == -1 ? context_ : request.truncate_to) {
    if (limit_ > context_) fail<UsageError>("truncate_prompt_tokens is {}, but the context is {}", limit_, context_);
  }

  std::vector<Prompt> make() && {
    if (const Chat* chat = std::get_if<Chat>(&request_.input)) {
      ChatInput prompt = render_chat(model_, *chat, guard());
      if (!prompt.spans.empty()) fail<UsageError>("embeddings and classes are for text only, and not for images");
      add(cut(std::move(prompt.tokens)));
    } else if (request_.output.task == PoolingTask::kRerank) {
      add_documents(std::get<std::vector<Prompt>>(request_.input));
    } else {
      for (const Prompt& prompt : std::get<std::vector<Prompt>>(request_.input)) {
        const auto* text = std::get_if<TextPrompt>(&prompt);
        add(text != nullptr ? encode(model_.pooling.default_prompt + text->text, text->add_special)
                            : cut(std::get<Tokens>(prompt)));
      }
    }
    return std::move(prompts_);
  }

 private:
  // A text that will be cut may be of any length.
  std::optional<int> guard() const { return limit_ > 0 ? std::nullopt : std::optional(context_); }

  void add(Tokens tokens) {
    // Nothing after a token changes its hidden state, so the padding need not be read.
    while (tokens.size() > 1 && tokens.back() == model_.pooling.pad_token) tokens.pop_back();
    if (tokens.empty()) fail<UsageError>("input {} is empty", prompts_.size());
    if (std::ssize(tokens) > context_) throw ContextOverflow(static_cast<int>(tokens.size()), context_);
    total_ += std::ssize(tokens);
    if (total_ > kMaxPooledTokens) fail<UsageError>("the inputs have more than {} tokens together", kMaxPooledTokens);
    prompts_.emplace_back(std::move(tokens));
  }

  // The first `leading` tokens and the last `trailing` ones stay.
  Tokens cut(Tokens tokens, int64_t leading = 0, int64_t trailing = 0) const {
    const int64_t excess = std::ssize(tokens) - limit_;
    if (limit_ == 0 || excess <= 0) return tokens;
    if (leading + trailing >= limit_) fail<UsageError>("truncate_prompt_tokens leaves no room for the text");
    const auto first = request_.keeps_end ? tokens.begin() + leading : tokens.end() - trailing - excess;
    tokens.erase(first, first + excess);
    return tokens;
  }

  // An embedding is read at the EOS token that the tokenizer adds, so a cut must spare it.
  Tokens encode(const std::string& text, bool add_special = true) const {
    Tokens tokens = model_.tokenizer.encode(text, {.add_special = add_special, .context = guard()});
    if (limit_ == 0 || !add_special) return cut(std::move(tokens));
    const Tokens framed = model_.tokenizer.encode("a");
    const Tokens plain = plain_tokens("a");
    const auto first = std::search(framed.begin(), framed.end(), plain.begin(), plain.end());
    return cut(std::move(tokens), first - framed.begin(), framed.end() - first - std::ssize(plain));
  }

  Tokens plain_tokens(const std::string& text) const { return model_.tokenizer.encode(text, {.add_special = false}); }

  std::string shortened(const std::string& text, int64_t most, bool keeps_end = false) const {
    if (most == 0) return text;
    const Tokens tokens = plain_tokens(text);
    if (std::ssize(tokens) <= most) return text;
    return model_.tokenizer.decode(keeps_end ? std::span(tokens).last(most) : std::span(tokens).first(most));
  }

  Tokens encode_pair(const std::string& query, const std::string& document) const {
    const std::string& instruction = request_.instruction ? *request_.instruction : model_.pooling.default_prompt;
    if (model_.chat_template.takes_pairs()) {
      return model_.chat_template.render_pair(instruction, query, document, guard());
    }
    // Clients of engines that do not know the prompt put it around their texts themselves.
    if (!model_.pooling.generates() || query.starts_with(kQwenOpening)) {
      if (request_.instruction) fail<UsageError>("this model's prompt has no place for an instruction");
      return model_.tokenizer.encode(query + document, {.context = guard()});
    }
    MarkedText text{std::string(kQwenOpening)};
    text.append(fmt::format("<Instruct>: {}\n<Query>: {}\n<Document>: {}",
                            instruction.empty() ? kQwenInstruction : instruction, query, document),
                true);
    text.append(kQwenClosing);
    return model_.tokenizer.encode(text, guard());
  }

  // The document gives way, since the model answers at the prompt's end.
  Tokens fit_pair(const std::string& query, const std::string& document) const {
    Tokens tokens = encode_pair(query, document);
    if (limit_ == 0) return tokens;
    // Where the document meets the prompt its tokens may differ, so one cut may not be enough.
    for (int64_t kept = std::ssize(plain_tokens(document)); std::ssize(tokens) > limit_;) {
      kept -= std::ssize(tokens) - limit_;
      if (kept <= 0) fail<UsageError>("truncate_prompt_tokens leaves no room for a document beside the query");
      tokens = encode_pair(query, shortened(document, kept, request_.keeps_end));
    }
    return tokens;
  }

  void add_documents(const std::vector<Prompt>& documents) {
    const std::string query = shortened(request_.query, request_.most_query_tokens);
    const bool compares_embeddings = model_.pooling.head == Head::kNone;
    if (compares_embeddings && request_.instruction)
      fail<UsageError>("for an embedding model, put the instruction in the query");
    if (compares_embeddings) add(encode(model_.pooling.default_prompt + query));
    for (const Prompt& given : documents) {
      const std::string document = shortened(std::get<TextPrompt>(given).text, request_.most_document_tokens);
      add(compares_embeddings ? encode(model_.pooling.default_prompt + document) : fit_pair(query, document));
    }
  }

  const ServedModel& model_;
  const PoolingRequest& request_;
  int context_;
  int limit_;
  std::vector<Prompt> prompts_;
  int64_t total_ = 0;
};

}  // namespace

GenerationRequest pooling_generation(const ServedModel& model, const PoolingRequest& request,
                                     GenerationRequest settings) {
  check_task(model, request.output);
  settings.max_tokens = 0;
  settings.keep_hidden = !model.pooling.generates();
  if (model.pooling.generates()) settings.candidates = yes_and_no(model);
  settings.input = PromptMaker(model, request).make();
  return settings;
}

}  // namespace lockstep
