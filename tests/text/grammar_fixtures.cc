#include "text/grammar_fixtures.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <stdexcept>

namespace lockstep {
namespace {

const GrammarCompiler& compiler() {
  static const GrammarCompiler shared(test_tokenizer());
  return shared;
}

}  // namespace

std::shared_ptr<const Grammar> compile(const GrammarSpec& spec, const ReplyFormat& format) {
  return compiler().compile(spec, format);
}

std::shared_ptr<const Grammar> of_schema(const std::string& schema) {
  return compile({GrammarSpec::Kind::kJsonSchema, schema});
}

std::string fault_of(const GrammarSpec& spec, std::string_view text) {
  const std::unique_ptr<TextMatcher> matcher = compiler().compile_matcher(spec)();
  matcher->append(text);
  return matcher->fault();
}

std::vector<TokenId> random_reply(const Grammar& grammar, unsigned seed) {
  std::mt19937 random(seed);
  const std::unique_ptr<TokenConstraint> constraint = grammar.start();
  std::vector<TokenId> tokens;
  while (!constraint->finished()) {
    const std::vector<TokenId> allowed = allowed_tokens(*constraint);
    if (allowed.empty() || tokens.size() > 20'000)
      throw std::logic_error("it cannot end: " + test_tokenizer().decode(tokens));
    // It favours the tokens that close things, and a few characters, so that values repeat.
    std::vector<TokenId> favoured = allowed;
    std::erase_if(favoured, [](TokenId token) {
      return token < 256 && std::string_view("\"]},.@ab01").find(static_cast<char>(token)) == std::string_view::npos;
    });
    const std::vector<TokenId>& from = favoured.empty() || random() % 3 == 0 ? allowed : favoured;
    tokens.push_back(from[random() % from.size()]);
    if (!constraint->accept(tokens.back())) throw std::logic_error("a token of the mask was refused");
  }
  return tokens;
}

std::string text_of(const std::vector<TokenId>& tokens) {
  return test_tokenizer().decode(std::span(tokens).first(tokens.size() - 1));
}

void expect_languages(GrammarSpec::Kind kind, const std::vector<Language>& languages) {
  for (const auto& [source, members, others] : languages) {
    SCOPED_TRACE(source);
    const GrammarSpec spec{kind, source};
    const auto grammar = compile(spec);
    for (const std::string& text : members) {
      EXPECT_TRUE(allows(*grammar, text)) << text;
      EXPECT_EQ(fault_of(spec, text), "") << text;
    }
    for (const std::string& text : others) {
      EXPECT_FALSE(allows(*grammar, text)) << text;
      EXPECT_NE(fault_of(spec, text), "") << text;
    }
    for (unsigned seed = 0; seed < 8; ++seed) {
      const std::string text = text_of(random_reply(*grammar, seed));
      EXPECT_EQ(fault_of(spec, text), "") << text;
    }
  }
}

}  // namespace lockstep
