#include <gmock/gmock.h>

#include <algorithm>
#include <future>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/grammar_fixtures.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;
using testing::HasSubstr;

constexpr char kCount[] = R"({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})";
constexpr char kRecord[] = R"({"type": "object", "required": ["n", "mode", "name", "flags"], "properties": {
    "n": {"type": "integer", "minimum": 3, "maximum": 12}, "mode": {"enum": ["fast", "7"]}, "name": {"type": "string"},
    "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}})";

constexpr ToolSyntax kSyntaxes[] = {ToolSyntax::kTaggedJson,  ToolSyntax::kTaggedXml, ToolSyntax::kBareJson,
                                    ToolSyntax::kGlm,         ToolSyntax::kKimi,      ToolSyntax::kGemma,
                                    ToolSyntax::kMistralList, ToolSyntax::kMistral};

std::shared_ptr<const Grammar> guard(const ReplyFormat& format, bool withholds) {
  return GrammarCompiler(test_tokenizer()).guard_calls(format, withholds);
}

// A guard leaves the end of the reply to the request.
bool lets_through(const Grammar& grammar, const std::string& text) {
  const std::unique_ptr<TokenConstraint> constraint = grammar.start();
  const std::vector<TokenId> tokens = test_tokenizer().encode(text + "<|im_end|>");
  return std::all_of(tokens.begin(), tokens.end(), [&](TokenId token) {
    const bool is_in_mask = std::ranges::binary_search(allowed_tokens(*constraint), token);
    EXPECT_EQ(constraint->accept(token), is_in_mask) << text;
    return is_in_mask;
  });
}

void expect_record(const std::string& text) {
  SCOPED_TRACE(text);
  const Json record = parse_json(text, "the reply");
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

TEST(Grammar, WhitespaceHasALimitAndControlTokensAreNoText) {
  EXPECT_TRUE(allows(*of_schema(kCount), "{\n" + std::string(31, ' ') + "\"n\": 7\n}"));
  EXPECT_FALSE(allows(*of_schema(kCount), "{\n" + std::string(32, ' ') + "\"n\": 7\n}"));
  EXPECT_FALSE(allows(*of_schema(R"({"type": "string"})"), R"("<|im_start|>")"));
}

TEST(Grammar, NoPlaceInACallTakesWhitespaceWithoutEnd) {
  const TokenId space = test_tokenizer().encode(" ")[0];
  for (const ToolSyntax syntax : kSyntaxes) {
    const auto grammar = compile({Kind::kToolCall}, format_with_tools(syntax, R"({"f": {"properties": {
        "a": {"enum": [[], {}, [1, {"b": null}]]}, "c": {"const": {"d": [], "e": {}}}}}})"));
    for (unsigned seed = 0; seed < 4; ++seed) {
      const auto constraint = grammar->start();
      for (const TokenId token : random_reply(*grammar, seed)) {
        int spaces = 0;
        while (spaces < 100 && constraint->accept(space)) ++spaces;
        ASSERT_LE(spaces, 32);
        constraint->roll_back(spaces);
        ASSERT_TRUE(constraint->accept(token));
      }
    }
  }
}

TEST(Grammar, ATextAnswerKeepsEveryByte) {
  ReplyFormat format = in_open_reasoning({});
  format.after_reasoning = "\n\n";
  EXPECT_TRUE(allows(*compile({Kind::kRegex, R"(\na)"}, format), "</think>\n\n\na"));
  EXPECT_FALSE(allows(*compile({Kind::kRegex, R"(\na)"}, format), "</think>\na"));
  // The parser drops one space at the start of such a reply.
  EXPECT_TRUE(allows(*compile({Kind::kRegex, "a"}, {.drops_leading_space = true}), " a"));
  EXPECT_TRUE(allows(*compile({Kind::kRegex, " a"}, {.drops_leading_space = true}), "  a"));
  EXPECT_FALSE(allows(*compile({Kind::kRegex, " a"}, {.drops_leading_space = true}), " a"));
}

TEST(Grammar, ItContinuesFromAPrefill) {
  const auto grammar = compile({Kind::kJsonSchema, kCount}, {.prefill = "\n{\"n\": 1"});
  EXPECT_TRUE(allows(*grammar, "2}"));
  EXPECT_FALSE(allows(*grammar, "{\"n\": 1}"));
  EXPECT_THAT(refusal_of([] {
                compile({Kind::kJsonSchema, kCount}, {.prefill = "{\"n\": no"});
              }),
              HasSubstr("as 'no' at byte 6"));
}

TEST(Grammar, EveryReplyThatTheMasksAllowFitsTheSchema) {
  const ReplyFormat format = in_open_reasoning({});
  const auto grammar = compile({Kind::kJsonSchema, kRecord}, format);
  for (unsigned seed = 0; seed < 30; ++seed) {
    expect_record(parse_reply(format, text_of(random_reply(*grammar, seed))).content);
  }
}

TEST(Grammar, EveryForcedCallParsesToArgumentsThatFitTheSchema) {
  for (const ToolSyntax syntax : kSyntaxes) {
    const ReplyFormat format = format_with_tools(syntax, std::string(R"({"now": null, "save": )") + kRecord + "}");
    const auto any = compile({Kind::kToolCall}, format);
    const auto named = compile({.kind = Kind::kToolCall, .tool_name = "now"}, format);
    const auto read_calls = [&](const std::string& text) {
      return parse_reply(format, text, {}, false, {.form = ReplyRules::Form::kCalls});
    };
    int saves = 0;
    for (unsigned seed = 0; seed < 20; ++seed) {
      EXPECT_EQ(read_calls(text_of(random_reply(*named, seed))), (Reply{"", "", {"now{}"}}));
      const std::string text = text_of(random_reply(*any, seed));
      SCOPED_TRACE(text);
      const Reply reply = read_calls(text);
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
  std::vector<std::future<std::vector<TokenId>>> replies;
  for (unsigned seed = 0; seed < 4; ++seed) {
    replies.push_back(std::async(std::launch::async, random_reply, std::cref(*shared), seed));
  }
  for (unsigned seed = 0; seed < 4; ++seed) EXPECT_EQ(replies[seed].get(), random_reply(*of_schema(kRecord), seed));
}

TEST(Grammar, OnlyAStrictToolIsRefusedForWhatCannotBeEnforced) {
  ReplyFormat format = format_with_tools(ToolSyntax::kBareJson, R"({"g": {"type": "null"},
      "f": {"properties": {"p": {"type": "string", "not": {"pattern": "(a)\\1"}}}}})");
  const auto grammar = compile({Kind::kToolCall}, format);
  EXPECT_TRUE(allows(*grammar, R"({"name": "f", "parameters": {"p": "aa"}})"));
  EXPECT_FALSE(allows(*grammar, R"({"name": "f", "parameters": {"p": 1}})"));
  EXPECT_TRUE(allows(*grammar, R"({"name": "g", "parameters": {"any": 1}})"));
  format.strict_tools = {"f"};
  EXPECT_THAT(refusal_of([&] { guard(format, false); }), HasSubstr("in the strict tool 'f', 'pattern'"));
}

TEST(Grammar, AListOfArgumentsIsCompleteUnlessItSaysOtherwise) {
  const auto grammar = compile({Kind::kToolCall}, format_with_tools(ToolSyntax::kBareJson, R"({
      "f": {"properties": {"a": {}}}, "g": {"properties": {"a": {}}, "additionalProperties": true}})"));
  EXPECT_FALSE(allows(*grammar, R"({"name": "f", "parameters": {"b": 1}})"));
  EXPECT_TRUE(allows(*grammar, R"({"name": "g", "parameters": {"b": 1}})"));
}

TEST(Grammar, ABareStringIsNeverOneThatWouldBeReadAsAnotherValue) {
  const auto grammar = compile({Kind::kToolCall}, format_with_tools(ToolSyntax::kTaggedXml, R"({"f": {"properties": {
      "p": {"type": ["string", "integer"], "maximum": 3, "minLength": 2}}}})"));
  const auto call = [](const std::string& value) {
    return "<tool_call>\n<function=f>\n<parameter=p>" + value + "</parameter>\n</function>\n</tool_call>";
  };
  for (const char* value : {"\n3\n", "\n5x\n", "ab", "\na\n\n"}) EXPECT_TRUE(allows(*grammar, call(value))) << value;
  for (const char* value : {"\n55\n", "\n 5\n", "\na\n", "a\n"}) EXPECT_FALSE(allows(*grammar, call(value))) << value;
}

TEST(Grammar, AForcedCallMayLeaveOutTheTagsThatCloseItsValues) {
  const ReplyFormat format = format_with_tools(ToolSyntax::kTaggedXml, R"({"f": {"properties": {
      "a": {"type": "string"}, "e": {"type": "string"}, "n": {"type": "integer"}}}})");
  const std::string text =
      "<tool_call>\n<function=f>\n<parameter=e>\n<parameter=n>\n5\n<parameter=a>\n"
      "see <parameter=x>\n</function>\n</tool_call>";
  EXPECT_TRUE(allows(*compile({Kind::kToolCall}, format), text));
  EXPECT_EQ(parse_reply(format, text, {}, false, {.form = ReplyRules::Form::kCalls}),
            (Reply{"", "", {R"(f{"e":"","n":5,"a":"see <parameter=x>"})"}}));
}

TEST(Grammar, AStrictCallIsEnforcedOnceItOpens) {
  for (const ToolSyntax syntax : kSyntaxes) {
    const auto call_of = [&](const char* tools) {
      return text_of(random_reply(*compile({Kind::kToolCall}, format_with_tools(syntax, tools)), 1));
    };
    ReplyFormat format = format_with_tools(syntax, std::string(R"({"loose": )") + kCount + R"(, "f": )" + kCount + "}");
    format.strict_tools = {"f"};
    const auto grammar = guard(format, false);
    EXPECT_TRUE(lets_through(*grammar, "Any <b>text</b>\xFF <|im_start|>"));
    EXPECT_TRUE(lets_through(*grammar, call_of((std::string(R"({"f": )") + kCount + "}").c_str()) + " and on"));
    EXPECT_TRUE(lets_through(*grammar, call_of(R"({"loose": null})")));
    EXPECT_FALSE(lets_through(*grammar, call_of(R"({"f": null})")));
  }
}

TEST(Grammar, AWithheldToolCannotBeCalled) {
  for (const ToolSyntax syntax : kSyntaxes) {
    const auto grammar = guard(format_with_tools(syntax, R"({"f": null})"), true);
    const auto call_of = [&](const char* tools) {
      return text_of(random_reply(*compile({Kind::kToolCall}, format_with_tools(syntax, tools)), 1));
    };
    EXPECT_TRUE(lets_through(*grammar, call_of(R"({"f": null})")));
    EXPECT_FALSE(lets_through(*grammar, " " + call_of(R"({"f2": null})")));
    EXPECT_TRUE(lets_through(*grammar, "A {brace} and <tool"));
  }
}

}  // namespace
}  // namespace lockstep
