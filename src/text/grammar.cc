#include "text/grammar.h"

#include <algorithm>
#include <functional>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.h"
#include "base/utf8.h"
#include "text/grammar/answer_matchers.h"
#include "text/grammar/calls.h"
#include "text/grammar/channels.h"
#include "text/grammar/matcher/constraint.h"
#include "text/grammar/reply_structure.h"
#include "text/reply/call_reader.h"

namespace lockstep {
namespace {

using grammar::Budget;
using grammar::ParserState;
using grammar::TokenGrammar;

constexpr size_t kCachedGrammars = 32;
constexpr int64_t kCachedWork = 2 * Budget::kLimit;  // which bounds their memory

class CompiledReply : public Grammar {
 public:
  CompiledReply(std::shared_ptr<const TokenGrammar> grammar, ParserState start)
      : grammar_(std::move(grammar)), start_(std::move(start)) {}
  std::unique_ptr<TokenConstraint> start() const override { return make_constraint(grammar_, start_); }

 private:
  std::shared_ptr<const TokenGrammar> grammar_;
  ParserState start_;
};

const char* subject_of(GrammarSpec::Kind kind) {
  using Kind = GrammarSpec::Kind;
  if (kind == Kind::kRegex) return "the regular expression";
  if (kind == Kind::kChoice) return "the choices";
  if (kind == Kind::kEbnf) return "the grammar";
  return kind == Kind::kToolCall ? "the tools' schemas" : "the schema";
}

template <class Compile>
auto naming_subject(GrammarSpec::Kind kind, const Compile& compile) {
  try {
    return compile();
  } catch (const Cancelled&) {
    throw;
  } catch (const Error& error) {
    fail<UsageError>("{} cannot be used: {}", subject_of(kind), error.what());
  }
}

// All that a reply's rules depend on.
std::string cache_key(Json what, const ReplyFormat& format) {
  return dump_json({std::move(what), format.reasoning_open, format.reasoning_close, format.after_reasoning,
                    format.starts_in_reasoning, format.drops_leading_space, format.tool_syntax, format.strict_tools,
                    format.parallel_tool_calls, format.prefill.empty(), format.has_channels}) +
         (format.tools ? dump_json(*format.tools) : "");
}

ParserState after_prefill(const TokenGrammar& grammar, std::string_view prefill, const std::stop_token& stop) {
  ParserState state = first_state(*grammar.root);
  for (size_t place = 0; place < prefill.size(); ++place) {
    throw_if_stopped(stop);
    state = after_text(std::move(state), prefill.substr(place, 1));
    if (state.is_dead())
      fail<UsageError>("the prefilled reply cannot go on as '{:.30}' at byte {}",
                       repair_utf8(prefill.substr(place, 60)), place);
  }
  return state;
}

}  // namespace

class GrammarCompiler::Impl {
 public:
  using Compile = std::function<const grammar::Rule*(grammar::Rules&, Budget&)>;

  explicit Impl(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  std::shared_ptr<const TokenGrammar> find_or_compile(std::string key, const ReplyFormat& format, bool is_open,
                                                      const std::stop_token& stop, const Compile& compile) {
    throw_if_stopped(stop);
    if (auto known = recall(key)) return known;
    if (!is_open && tokenizer_.info().end_of_turn.empty()) fail("the model has no token that ends a reply");
    const auto made = std::make_shared<TokenGrammar>();
    Budget budget(stop);
    made->root = compile(made->rules, budget);
    made->is_open = is_open;
    std::call_once(indexed_, [this] { vocabulary_ = std::make_shared<const grammar::Vocabulary>(tokenizer_); });
    made->vocabulary = vocabulary_;
    for (const TokenId token : vocabulary_->control_tokens()) {
      const std::string_view text = tokenizer_.token_bytes(token);
      if (!text.empty() && !tokenizer_.ends_turn(token) && is_reply_marker(text, format))
        made->markers.push_back(token);
    }
    remember({std::move(key), made, budget.spent_in_all()});
    return made;
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const TokenGrammar> grammar;
    int64_t work;
  };

  std::shared_ptr<const TokenGrammar> recall(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(cache_.begin(), cache_.end(), [&](const Entry& entry) { return entry.key == key; });
    if (found == cache_.end()) return nullptr;
    cache_.splice(cache_.begin(), cache_, found);
    return found->grammar;
  }

  void remember(Entry entry) {
    std::list<Entry> dropped;  // freed after the lock
    const std::lock_guard lock(mutex_);
    entry.work += std::ssize(entry.key) / 8;
    work_ += entry.work;
    cache_.push_front(std::move(entry));
    while (cache_.size() > kCachedGrammars || (work_ > kCachedWork && cache_.size() > 1)) {
      work_ -= cache_.back().work;
      dropped.splice(dropped.end(), cache_, std::prev(cache_.end()));
    }
  }

  Tokenizer tokenizer_;
  std::once_flag indexed_;
  std::shared_ptr<const grammar::Vocabulary> vocabulary_;
  std::mutex mutex_;
  std::list<Entry> cache_;  // most recently used first
  int64_t work_ = 0;
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer) : impl_(std::make_unique<Impl>(std::move(tokenizer))) {}
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& spec, const ReplyFormat& format,
                                                        const std::stop_token& stop) const {
  const std::string key = cache_key({spec.kind, spec.text, spec.tool_name, spec.choices, spec.is_strict}, format);
  const auto compiled = naming_subject(spec.kind, [&] {
    return impl_->find_or_compile(key, format, false, stop, [&](auto& rules, Budget& budget) {
      return compile_reply(spec, format, rules, budget);
    });
  });
  return std::make_shared<CompiledReply>(compiled, after_prefill(*compiled, format.prefill, stop));
}

std::shared_ptr<const Grammar> GrammarCompiler::guard_calls(const ReplyFormat& format, bool withholds,
                                                            const std::stop_token& stop) const {
  const auto compiled = naming_subject(GrammarSpec::Kind::kToolCall, [&] {
    return impl_->find_or_compile(cache_key(withholds, format), format, true, stop, [&](auto& rules, Budget& budget) {
      if (format.has_channels) return compile_channel_guard(format, rules, budget);
      return compile_call_guard(format, withholds, rules, budget);
    });
  });
  try {
    return std::make_shared<CompiledReply>(compiled, after_prefill(*compiled, format.prefill, stop));
  } catch (const UsageError&) {
    // A prefill may well mention a call that the model is not to make.
    if (!format.strict_tools.empty()) throw;
    return std::make_shared<CompiledReply>(compiled, first_state(*compiled->root));
  }
}

TextMatcherMaker GrammarCompiler::compile_matcher(const GrammarSpec& spec, const std::stop_token& stop) const {
  Budget budget(stop);
  return naming_subject(spec.kind, [&] { return compile_answer_matcher(spec, budget); });
}

}  // namespace lockstep
