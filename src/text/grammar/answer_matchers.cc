#include "text/grammar/answer_matchers.h"

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "text/grammar/matcher/parser.h"
#include "text/grammar/reply_structure.h"
#include "text/grammar/schema/validator.h"

namespace lockstep::grammar {
namespace {

class SchemaMatcher : public TextMatcher {
 public:
  explicit SchemaMatcher(std::shared_ptr<const Schema> schema) : schema_(std::move(schema)) {}

  void append(std::string_view bytes) override {
    text_ += bytes;
    for (const char byte : bytes) {
      if (std::exchange(is_escaped_, in_string_ && !is_escaped_ && byte == '\\')) continue;
      in_string_ ^= byte == '"';
      if (!in_string_) depth_ += byte == '{' || byte == '[' ? 1 : byte == '}' || byte == ']' ? -1 : 0;
    }
  }

  // It may be asked at every line, so a text that is plainly open is not parsed.
  std::string fault() override {
    return in_string_ || depth_ > 0 ? "it is incomplete" : find_violation(*schema_, text_);
  }

 private:
  std::shared_ptr<const Schema> schema_;
  std::string text_;
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool is_escaped_ = false;
};

class RuleMatcher : public TextMatcher {
 public:
  RuleMatcher(std::shared_ptr<const Rules> rules, const Rule& root)
      : rules_(std::move(rules)), state_(first_state(root)) {}

  void append(std::string_view bytes) override { state_ = after_text(std::move(state_), bytes); }
  std::string fault() override {
    return state_.is_complete ? "" : state_.is_dead() ? "it does not fit" : "it is incomplete";
  }

 private:
  std::shared_ptr<const Rules> rules_;
  ParserState state_;
};

}  // namespace

TextMatcherMaker compile_answer_matcher(const GrammarSpec& spec, Budget& budget) {
  if (spec.is_json()) {
    const auto schema = std::make_shared<const Schema>(read_schema(schema_of(spec), Unusable::kRefuse, budget));
    return [schema] { return std::make_unique<SchemaMatcher>(schema); };
  }
  const auto rules = std::make_shared<Rules>();
  const Rule* root = compile_answer(spec, *rules, budget);
  return [rules, root] { return std::make_unique<RuleMatcher>(rules, *root); };
}

}  // namespace lockstep::grammar
