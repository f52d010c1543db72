#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "base/token_constraint.h"
#include "text/reply_format.h"
#include "text/text_matcher.h"
#include "text/tokenizer.h"

namespace lockstep {

// What a reply must consist of once its reasoning has ended.
struct GrammarSpec {
  enum class Kind { kJsonObject, kJsonSchema, kRegex, kChoice, kEbnf, kToolCall };
  bool is_json() const { return kind == Kind::kJsonObject || kind == Kind::kJsonSchema; }

  Kind kind = Kind::kJsonObject;
  std::string text;                  // The schema as JSON text, the pattern or the grammar.
  std::string tool_name;             // For kToolCall: the tool to call, or empty for any of the reply format's tools.
  std::vector<std::string> choices;  // For kChoice.
  bool is_strict = false;  // For kJsonSchema: a list of properties is complete unless the schema says otherwise.
};

// A compiled GrammarSpec. Immutable and safe to share between threads.
class Grammar {
 public:
  virtual ~Grammar() = default;
  // The state for one reply.
  virtual std::unique_ptr<TokenConstraint> start() const = 0;
};

// One per model; safe to share between threads. Constructing it is free: the vocabulary is indexed on first use.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(Tokenizer tokenizer);
  ~GrammarCompiler();

  // Throws UsageError for a schema that is malformed, unsupported or too large, or a prefill that it does not allow,
  // and Cancelled once a stop is requested. Recent results are cached. If the format has tools, the reply may
  // call them in place of its answer.
  std::shared_ptr<const Grammar> compile(const GrammarSpec& spec, const ReplyFormat& format,
                                         const std::stop_token& stop = {}) const;
  // Leaves a reply free, except that a call must name one of the format's tools, and that a strict tool's arguments
  // must fit. `withholds` says that the prompt lists further tools, which it does to stay cached.
  std::shared_ptr<const Grammar> guard_calls(const ReplyFormat& format, bool withholds,
                                             const std::stop_token& stop = {}) const;
  // For the answer alone, as text: no reasoning, calls or prefill. Not for kToolCall.
  TextMatcherMaker compile_matcher(const GrammarSpec& spec, const std::stop_token& stop = {}) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Closes the reasoning after `budget` tokens, and otherwise allows what `rest` does: anything, if it is null.
std::shared_ptr<const Grammar> limit_reasoning(std::shared_ptr<const Grammar> rest, int budget,
                                               const Tokenizer& tokenizer, const ReplyFormat& format);

}  // namespace lockstep
