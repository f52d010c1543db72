#include <gmock/gmock.h>

#include <future>
#include <nlohmann/json.hpp>
#include <random>

#include "base/json.h"
#include "text/fixtures.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;
using testing::HasSubstr;

constexpr char kCount[] = R"({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})";
constexpr char kRecord[] = R"({"type": "object", "required": ["n", "mode", "name", "flags"], "properties": {
    "n": {"type": "integer", "minimum": 3, "maximum": 12}, "mode": {"enum": ["fast", "7"]}, "name": {"type": "string"},
    "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}})";

std::shared_ptr<const Grammar> compile(const GrammarSpec& spec, const ReplyFormat& format = {}) {
  return GrammarCompiler(test_tokenizer()).compile(spec, format);
}

std::shared_ptr<const Grammar> of_schema(const std::string& schema) { return compile({Kind::kJsonSchema, schema}); }

// What the worst possible model would write. It favours the long tokens, which are the ones that close things.
std::vector<TokenId> random_reply(const Grammar& grammar, unsigned seed) {
  std::mt19937 random(seed);
  const std::unique_ptr<TokenConstraint> constraint = grammar.start();
  std::vector<TokenId> tokens;
  while (!constraint->finished()) {
    std::vector<TokenId> allowed = allowed_tokens(*constraint);
    // Inside bare text, the parser may take this for the end of a call whose last value was not closed.
    if (allowed.size() > 100) std::erase(allowed, *test_tokenizer().find_added("</tool_call>"));
    if (allowed.empty() || tokens.size() > 20'000) throw std::logic_error("the reply cannot end");
    tokens.push_back(allowed[std::max(random() % allowed.size(), random() % allowed.size())]);
    if (!constraint->accept(tokens.back())) throw std::logic_error("a token of the mask was refused");
  }
  return tokens;
}

std::string text_of(const std::vector<TokenId>& tokens) {
  return test_tokenizer().decode(std::span(tokens).first(tokens.size() - 1));
}

void expect_record(const std::string& text) {
  SCOPED_TRACE(text);
  const Json record = parse_json(text, "the reply");
  EXPECT_EQ(record.size(), 4);
  EXPECT_TRUE(record.at("n").is_number_integer() && record.at("n") >= 3 && record.at("n") <= 12);
  EXPECT_TRUE(record.at("mode") == "fast" || record.at("mode") == "7");
  EXPECT_TRUE(record.at("name").is_string());
  EXPECT_TRUE(record.at("flags").is_array() && record.at("flags").size() <= 2);
}

TEST(Grammar, TheSchemaAppliesOnceReasoningEnds) {
  const auto grammar = compile({Kind::kJsonSchema, kCount}, in_open_reasoning({}));
  EXPECT_TRUE(allows(*grammar, "Free {text} щ <b>\n</think>\n\n{\"n\":7}"));
  EXPECT_FALSE(allows(*grammar, "Free text\n</think>\n\nSure: {\"n\":7}"));
  EXPECT_FALSE(allows(*grammar, "</think>{\"n\":\"7\"}"));
  EXPECT_FALSE(allows(*grammar, "</think>{}"));
  EXPECT_FALSE(allows(*grammar, "{\"n\":7}"));
}

TEST(Grammar, ReasoningIsOptionalWhereThePromptDoesNotOpenIt) {
  const auto grammar = compile({Kind::kJsonObject}, {.reasoning_open = "<think>", .reasoning_close = "</think>"});
  EXPECT_TRUE(allows(*grammar, "<think>\nHm.\n</think>\n\n{\"any\": [1, {\"b\": null}]}"));
  EXPECT_TRUE(allows(*grammar, "{}"));
  EXPECT_FALSE(allows(*grammar, "[]"));
}

TEST(Grammar, KeywordsAreEnforced) {
  const std::string cases[][3] = {
      {R"({"type": "string", "pattern": "^[a-c]{2}\\d$"})", R"("ab1")", R"("ad1")"},
      {R"({"type": "string", "format": "date"})", R"("2024-02-09")", R"("2024-13-09")"},
      {R"({"type": "string", "maxLength": 2})", R"("щ🦊")", R"("abc")"},
      {R"({"type": "number", "minimum": 0, "maximum": 1})", "0.25", "1.5"},
      {R"({"type": "integer", "multipleOf": 5})", "35", "36"},
      {R"({"type": "array", "minItems": 2})", "[1, \"a\"]", "[1]"},
      {R"({"type": ["boolean", "null"]})", "null", "0"},
      {R"({"anyOf": [{"const": "a"}, {"type": "integer"}]})", R"("a")", R"("b")"},
      {R"({"type": "object", "required": ["unlisted"]})", R"({"unlisted": []})", "{}"},
      {R"({"properties": {"title": {"type": "null"}}, "title": "A"})", R"({"title": null})", R"({"title": 1})"},
      {R"({"type": "array", "items": {"$ref": "#"}})", "[[], [[]]]", "[[1]]"},
      {R"({"$defs": {"n": {"type": "null"}}, "items": {"$ref": "#/$defs/n"}})", "[null]", "[1]"},
      {kCount, "{\n    \"n\": 7\n}", "{" + std::string(100, ' ') + "\"n\": 7}"},
      {R"({"type": "string"})", R"("a")", R"("<|im_start|>")"},
  };
  for (const auto& [schema, right, wrong] : cases) {
    const auto grammar = of_schema(schema);
    EXPECT_TRUE(allows(*grammar, right)) << schema;
    EXPECT_FALSE(allows(*grammar, wrong)) << schema;
  }
}

TEST(Grammar, EveryReplyThatTheMasksAllowFitsTheSchema) {
  const ReplyFormat format = in_open_reasoning({});
  const auto grammar = compile({Kind::kJsonSchema, kRecord}, format);
  for (unsigned seed = 0; seed < 30; ++seed) {
    expect_record(parse_reply(format, text_of(random_reply(*grammar, seed))).content);
  }
}

TEST(Grammar, EveryForcedCallParsesToArgumentsThatFitTheSchema) {
  for (const ToolSyntax syntax : {ToolSyntax::kTaggedJson, ToolSyntax::kTaggedXml, ToolSyntax::kBareJson,
                                  ToolSyntax::kGlm, ToolSyntax::kKimi, ToolSyntax::kGemma}) {
    const ReplyFormat format = format_with_tools(syntax, std::string(R"({"now": null, "save": )") + kRecord + "}");
    const auto any = compile({Kind::kToolCall}, format);
    const auto named = compile({.kind = Kind::kToolCall, .tool_name = "now"}, format);
    int saves = 0;
    for (unsigned seed = 0; seed < 20; ++seed) {
      EXPECT_EQ(parse_reply(format, text_of(random_reply(*named, seed))), (Reply{"", "", {"now{}"}}));
      const std::string text = text_of(random_reply(*any, seed));
      SCOPED_TRACE(text);
      const Reply reply = parse_reply(format, text);
      EXPECT_TRUE(reply.content.empty() && !reply.calls.empty());
      for (const std::string& call : reply.calls) {
        if (call == "now{}") continue;
        expect_record(call.substr(std::string_view("save").size()));
        ++saves;
      }
    }
    EXPECT_GT(saves, 0);
  }
}

TEST(Grammar, RollingBackRestoresTheMask) {
  const auto grammar = compile({Kind::kJsonSchema, kRecord}, in_open_reasoning({}));
  const std::vector<TokenId> tokens = random_reply(*grammar, 1);
  const auto plain = grammar->start();
  const auto speculating = grammar->start();
  for (size_t position = 0; position < tokens.size(); ++position) {
    const size_t drafts = std::min<size_t>(4, tokens.size() - position);
    for (size_t i = 0; i < drafts; ++i) ASSERT_TRUE(speculating->accept(tokens[position + i]));
    EXPECT_FALSE(speculating->accept(*test_tokenizer().find_added("<|im_start|>")));
    speculating->roll_back(static_cast<int>(drafts));
    ASSERT_EQ(allowed_tokens(*speculating), allowed_tokens(*plain));
    ASSERT_TRUE(plain->accept(tokens[position]) && speculating->accept(tokens[position]));
  }
  EXPECT_TRUE(speculating->finished());
}

// Masks are worked out on first use and then shared, which must not show.
TEST(Grammar, RepliesDoNotDependOnOthersThatShareTheGrammar) {
  const GrammarCompiler compiler(test_tokenizer());
  const auto shared = compiler.compile({Kind::kJsonSchema, kRecord}, {});
  EXPECT_EQ(compiler.compile({Kind::kJsonSchema, kRecord}, {}), shared);
  std::vector<std::future<std::vector<TokenId>>> replies;
  for (unsigned seed = 0; seed < 4; ++seed) {
    replies.push_back(std::async(std::launch::async, random_reply, std::cref(*shared), seed));
  }
  for (unsigned seed = 0; seed < 4; ++seed) EXPECT_EQ(replies[seed].get(), random_reply(*of_schema(kRecord), seed));
}

TEST(Grammar, ASchemaThatCannotBeEnforcedIsRefusedWithItsCause) {
  std::string deep = "{}";
  for (int level = 0; level < 40; ++level) deep = R"({"items": )" + deep + "}";
  const std::string cases[][2] = {
      {"{", "line 1"},
      {R"({"type": "text"})", "used: Unsupported type \"text\""},
      {R"({"type": "array", "uniqueItems": true})", "'uniqueItems'"},
      {R"({"type": "number", "multipleOf": 0.5})", "'multipleOf'"},
      {R"({"type": "string", "pattern": "a+", "maxLength": 3})", "'maxLength'"},
      {R"({"$ref": "other.json"})", "'$ref'"},
      {R"({"$ref": "#/unchecked", "unchecked": {}})", "'$ref'"},
      {R"({"$ref": "#/$defs/absent"})", "Cannot find"},
      {R"({"type": "string", "pattern": "((a{99}){99}){99}"})", "longer than 4096"},
      {R"({"type": "array", "minItems": 1000000000})", "'minItems' is above"},
      {R"({"const": ")" + std::string(200'000, 'a') + "\"}", "exceed 131072 bytes"},
      {deep, "32 levels"},
  };
  for (const auto& schema_and_cause : cases) {
    EXPECT_THAT(refusal_of([&] { of_schema(schema_and_cause[0]); }), HasSubstr(schema_and_cause[1]));
  }
}

TEST(Grammar, AToolIsStillCalledIfPartOfItsSchemaCannotBeEnforced) {
  const ReplyFormat format = format_with_tools(
      ToolSyntax::kBareJson, R"({"f": {"properties": {"p": {"type": "array", "uniqueItems": true}}}})");
  const auto grammar = compile({Kind::kToolCall}, format);
  EXPECT_TRUE(allows(*grammar, R"({"name": "f", "parameters": {"p": [1, 1]}})"));
  EXPECT_FALSE(allows(*grammar, R"({"name": "f", "parameters": {"p": 1}})"));
}

}  // namespace
}  // namespace lockstep
