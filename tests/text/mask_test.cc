// Masks take short cuts through the vocabulary, which show only with tokens of several characters.
#include <gtest/gtest.h>

#include <random>

#include "text/bpe/tokenizer_spec.h"
#include "text/fixtures.h"
#include "text/grammar/matcher/parser.h"
#include "text/grammar/reply_structure.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;

// Bytes, and every text of two or three of some awkward pieces.
Tokenizer awkward_tokenizer() {
  const std::string pieces[] = {"a", "1", "\"", "\\", "<", ",", "}", "\n", "щ", "\xE2\x80", "\xA8"};
  TokenizerSpec spec{.byte_level = true};
  for (int byte = 0; byte < 256; ++byte) spec.pieces.push_back(spell_bytes(std::string(1, static_cast<char>(byte))));
  for (const std::string& first : pieces) {
    for (const std::string& second : pieces) {
      spec.pieces.push_back(spell_bytes(first + second));
      for (const std::string& third : pieces) spec.pieces.push_back(spell_bytes(first + second + third));
    }
  }
  for (const char* piece : {"aaaa", "aaaaaa", "a/aaa", "\":\"", "\"]"}) spec.pieces.push_back(spell_bytes(piece));
  spec.info.eos = static_cast<TokenId>(spec.pieces.size());
  spec.added.push_back({.text = "<|end|>", .id = *spec.info.eos, .special = true});
  spec.pieces.push_back("<|end|>");
  return Tokenizer(std::move(spec));
}

TEST(Mask, HoldsJustTheTokensWhoseBytesTheParserTakes) {
  const Tokenizer tokenizer = awkward_tokenizer();
  const GrammarCompiler compiler(tokenizer);
  const ReplyFormat tagged = format_with_tools(
      ToolSyntax::kTaggedXml, R"({"f": {"required": ["p"], "properties": {"p": {"type": "string", "maxLength": 7}}}})");
  const std::pair<GrammarSpec, ReplyFormat> cases[] = {
      {{Kind::kJsonSchema, R"({"type": "string", "minLength": 2, "maxLength": 9})"}, {}},
      {{Kind::kJsonSchema, R"({"type": "string", "minLength": 12, "maxLength": 40})"}, in_open_reasoning({})},
      {{Kind::kJsonSchema, R"({"type": "string", "pattern": "^.{3,8}$"})"}, {}},
      {{Kind::kJsonSchema, R"({"type": "string", "pattern": "a1$", "maxLength": 9})"}, {}},
      {{Kind::kJsonSchema,
        R"({"type": "array", "minItems": 9, "uniqueItems": true, "items": {"type": "string", "maxLength": 2}})"},
       {}},
      {{Kind::kJsonSchema,
        R"({"type": "object", "minProperties": 4, "propertyNames": {"pattern": "^[a1щ]{1,2}$"}, "additionalProperties": {"const": 1}})"},
       {}},
      {{Kind::kJsonSchema,
        R"({"type": "array", "minItems": 3, "uniqueItems": true, "items": {"enum": ["a", "1", ","]}})"},
       {}},
      {{Kind::kRegex, R"([^/]{4,9}/a*)"}, {}},
      {{Kind::kEbnf, R"(root ::= .{0,2} ("a" root "1")? ",")"}, {}},
      {{Kind::kToolCall}, tagged},
  };
  std::mt19937 random(1);
  std::vector<uint32_t> mask(ceil_div(tokenizer.size(), 32));
  for (const auto& [spec, format] : cases) {
    grammar::Rules rules;
    grammar::Budget budget;
    grammar::ParserState state = first_state(*compile_reply(spec, format, rules, budget));
    const auto constraint = compiler.compile(spec, format)->start();
    std::string text;
    for (int count = 0; count < 60; ++count) {
      constraint->fill_mask(mask);
      std::vector<TokenId> allowed;
      for (TokenId token = 0; token < *tokenizer.info().eos; ++token) {
        const std::string_view bytes = tokenizer.token_bytes(token);
        const bool is_in_mask = (mask[token / 32] >> (token % 32) & 1U) != 0;
        ASSERT_EQ(is_in_mask, !after_text(state, bytes).is_dead()) << spec.text << ": " << text << " + " << bytes;
        if (is_in_mask) allowed.push_back(token);
      }
      if (allowed.empty()) break;
      const bool ends_thought = format.starts_in_reasoning && count == 2;
      for (const TokenId token :
           ends_thought ? tokenizer.encode("</think>") : std::vector{allowed[random() % allowed.size()]}) {
        ASSERT_TRUE(constraint->accept(token));
        state = after_text(state, tokenizer.token_bytes(token));
        text += tokenizer.token_bytes(token);
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
