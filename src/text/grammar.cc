#include "text/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>

#include "base/cancelled.h"
#include "base/error.h"
#include "base/strings.h"
#include "text/chat/template_traits.h"
#include "text/grammar/reply_structure.h"
#include "text/reply/call_reader.h"

namespace lockstep {
namespace {

constexpr size_t kCachedGrammars = 32;

bool is_reply_marker(std::string_view text) {
  for (const auto& [open, close] : kReasoningMarkers) {
    if (open.starts_with(text) || close == text) return true;
  }
  const auto syntaxes = {ToolSyntax::kTaggedXml, ToolSyntax::kKimi, ToolSyntax::kGemma};  // The others add no markers.
  return std::any_of(syntaxes.begin(), syntaxes.end(),
                     [text](ToolSyntax syntax) { return is_call_marker(text, syntax); });
}

// XGrammar takes an empty text for a token that no grammar allows.
std::string_view grammar_text(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view text = tokenizer.token_bytes(token);
  return !tokenizer.is_special(token) || is_reply_marker(text) ? text : std::string_view();
}

// XGrammar's messages may start with the time and a line of its source.
std::string_view without_source_position(std::string_view message) {
  const size_t file_end = message.starts_with('[') ? message.find(".cc:") : std::string_view::npos;
  return trim(file_end == std::string_view::npos ? message : message.substr(message.find(' ', file_end) + 1));
}

class Matcher : public TokenConstraint {
 public:
  Matcher(const xgrammar::CompiledGrammar& grammar, Tokenizer tokenizer)
      : matcher_(grammar), tokenizer_(std::move(tokenizer)), words_(xgrammar::GetBitmaskSize(tokenizer_.size())) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    std::fill(mask.begin(), mask.end(), 0);
    if (finished()) return true;
    auto size = static_cast<int64_t>(words_.size());
    DLTensor tensor{words_.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &size, nullptr, 0};
    matcher_.FillNextTokenBitmask(&tensor);
    if (const int used = tokenizer_.size() % 32; used > 0) words_.back() &= (1U << used) - 1;
    std::copy_n(words_.begin(), std::min(words_.size(), mask.size()), mask.begin());
    return true;
  }

  bool accept(TokenId token) override {
    const bool has_meaning = tokenizer_.ends_turn(token) || !grammar_text(tokenizer_, token).empty();
    return !finished() && has_meaning && matcher_.AcceptToken(token);
  }

  void roll_back(int count) override { matcher_.Rollback(count); }
  bool finished() const override { return matcher_.IsTerminated(); }

 private:
  xgrammar::GrammarMatcher matcher_;
  Tokenizer tokenizer_;
  std::vector<uint32_t> words_;
};

class AnswerMatcher : public TextMatcher {
 public:
  explicit AnswerMatcher(const xgrammar::CompiledGrammar& grammar) : matcher_(grammar) {}
  bool accept(std::string_view bytes) override { return matcher_.AcceptString(std::string(bytes)); }
  bool complete() override { return matcher_.IsCompleted(); }

 private:
  xgrammar::GrammarMatcher matcher_;
};

class CompiledReply : public Grammar {
 public:
  CompiledReply(xgrammar::CompiledGrammar grammar, Tokenizer tokenizer)
      : grammar_(std::move(grammar)), tokenizer_(std::move(tokenizer)) {}

  std::unique_ptr<TokenConstraint> start() const override { return std::make_unique<Matcher>(grammar_, tokenizer_); }
  std::unique_ptr<TextMatcher> start_text() const { return std::make_unique<AnswerMatcher>(grammar_); }

 private:
  xgrammar::CompiledGrammar grammar_;
  Tokenizer tokenizer_;
};

}  // namespace

class GrammarCompiler::Impl {
 public:
  explicit Impl(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  std::shared_ptr<const Grammar> compile(const std::string& description) {
    if (auto known = recall(description)) return known;
    // Masks are worked out when first needed, so the cost follows the reply and not the size of the schema.
    xgrammar::GrammarCompiler compiler(vocabulary(), 1, false, -1, true);
    auto grammar = std::make_shared<const CompiledReply>(compiler.CompileStructuralTag(description), tokenizer_);
    const std::lock_guard lock(cache_mutex_);
    cache_.emplace_front(description, grammar);
    if (cache_.size() > kCachedGrammars) cache_.pop_back();
    return grammar;
  }

 private:
  std::shared_ptr<const Grammar> recall(const std::string& description) {
    const std::lock_guard lock(cache_mutex_);
    const auto found =
        std::find_if(cache_.begin(), cache_.end(), [&](auto& entry) { return entry.first == description; });
    if (found == cache_.end()) return nullptr;
    cache_.splice(cache_.begin(), cache_, found);
    return found->second;
  }

  const xgrammar::TokenizerInfo& vocabulary() {
    const std::lock_guard lock(vocabulary_mutex_);
    if (vocabulary_) return *vocabulary_;
    const std::vector<TokenId>& ends = tokenizer_.info().end_of_turn;
    if (ends.empty()) fail("the model has no token that ends a reply");
    std::vector<std::string> texts;
    for (TokenId token = 0; token < tokenizer_.size(); ++token) texts.emplace_back(grammar_text(tokenizer_, token));
    return vocabulary_.emplace(texts, xgrammar::VocabType::RAW, tokenizer_.size(), ends);
  }

  Tokenizer tokenizer_;
  std::mutex vocabulary_mutex_;
  std::optional<xgrammar::TokenizerInfo> vocabulary_;
  std::mutex cache_mutex_;
  std::list<std::pair<std::string, std::shared_ptr<const Grammar>>> cache_;  // Most recently used first.
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer) : impl_(std::make_unique<Impl>(std::move(tokenizer))) {}
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& spec, const ReplyFormat& format,
                                                        const std::stop_token& stop) const {
  throw_if_stopped(stop);
  try {
    return impl_->compile(describe_reply(spec, format));
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    fail<UsageError>("{} cannot be used: {:.300}",
                     spec.kind == GrammarSpec::Kind::kToolCall ? "the tools' schema" : "the schema",
                     without_source_position(error.what()));
  }
}

TextMatcherMaker GrammarCompiler::compile_matcher(const GrammarSpec& spec, const std::stop_token& stop) const {
  const auto grammar = std::static_pointer_cast<const CompiledReply>(compile(spec, {}, stop));
  return [grammar] { return grammar->start_text(); };
}

}  // namespace lockstep
