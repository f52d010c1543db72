#include <gmock/gmock.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "text/grammar_fixtures.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;
using Form = ReplyRules::Form;

constexpr char kCount[] = R"({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})";
const std::string kNext = "<|end|><|start|>assistant";
const std::string kThought = "<|channel|>analysis<|message|>Hm, щ." + kNext;
const std::string kFinal = "<|channel|>final<|message|>";

ReplyFormat harmony(bool has_tools = true) {
  ReplyFormat format;
  if (has_tools) format = format_with_tools(ToolSyntax::kHarmony, std::string(R"({"now": null, "f": )") + kCount + "}");
  format.reasoning_open = "<|channel|>analysis<|message|>";
  format.reasoning_close = "<|end|>";
  format.has_channels = true;
  return format;
}

std::string call(const std::string& name, const std::string& arguments) {
  return "<|channel|>commentary to=functions." + name + " <|constrain|>json<|message|>" + arguments;
}

TEST(Channels, TellReasoningContentAndCallsApart) {
  const std::pair<std::string, Reply> replies[] = {
      {kThought + kFinal + " 4\n", {"Hm, щ.", " 4\n"}},
      {kFinal + "4<|end|>", {"", "4"}},
      {kThought + kThought + kFinal + "4", {"Hm, щ.\n\nHm, щ.", "4"}},
      {kThought + call("f", R"({"n": 2})"), {"Hm, щ.", "", {R"(f{"n":2})"}}},
      {"<|channel|>commentary<|message|>Looking.\n" + kNext + call("now", ""), {"", "Looking.", {"now{}"}}},
      {"<|channel|>commentary<|message|>One." + kNext + kFinal + "Two.", {"", "One.\n\nTwo."}},
      {call("now", "{}") + kNext + call("f", R"({"n": "2",})"), {"", "", {"now{}", R"(f{"n":2})"}}},
      {call("other", R"({"a": "<|end|>"})"), {"", "", {R"(other{"a":"<|end|>"})"}}},
      {"<|channel|>analysis to=python code<|message|>print(\"a\")\n",
       {"", "", {R"json(python{"input":"print(\"a\")\n"})json"}}},
      {kFinal + R"(Write <|end|> or {"name": "now", "arguments": {}})",
       {"", R"(Write <|end|> or {"name": "now", "arguments": {}})"}},
      {"<|channel|>analysis<|message|>Is <|end|> one?" + kNext + kFinal + "Yes", {"Is <|end|> one?", "Yes"}},
      {" No header", {"", " No header"}},
      {"<|channel|>final No marker", {"", "No marker"}},
      {"<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.", {"Hm."}},
  };
  for (const auto& [text, expected] : replies) EXPECT_EQ(parse_reply(harmony(), text), expected) << text;
}

TEST(Channels, AHeadersPartsComeInAnyOrder) {
  for (const std::string header :
       {" to=functions.f<|channel|>commentary json", "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>analysis to=functions.f code", "<|channel|>commentary to=functions.f<|channel|>commentary",
        "<|channel|>commentary to=f"}) {
    EXPECT_EQ(parse_reply(harmony(), header + R"(<|message|>{"n":1})"), (Reply{"", "", {R"(f{"n":1})"}})) << header;
  }
}

TEST(Channels, WithoutToolsACallIsReasoning) {
  EXPECT_EQ(parse_reply(harmony(false), "<|channel|>analysis to=browser.search<|message|>{}"), (Reply{"{}"}));
}

TEST(Channels, ALengthLimitLeaksNoHeaderAndEndsNoCall) {
  const std::vector<TokenId> tokens = test_tokenizer().encode(kThought + call("f", R"({"n": 25})"));
  for (size_t count = 0; count < tokens.size(); ++count) {
    ReplyParser parser(harmony());
    Reply reply;
    for (size_t i = 0; i < count; ++i) reply.add(parser.push(test_tokenizer(), tokens[i]));
    reply.add(parser.finish(true));
    EXPECT_EQ(reply.content, "");
    EXPECT_THAT(reply.reasoning, testing::Not(testing::HasSubstr("<")));
    EXPECT_THAT(reply.calls, testing::Each(testing::EndsWith("...")));
  }
}

TEST(Channels, StopStringsEndContentAlone) {
  EXPECT_EQ(parse_reply(harmony(), kThought + kFinal + "4 Hm more", {"Hm", "final"}), (Reply{"Hm, щ.", "4 "}));
}

TEST(Channels, AReplyGoesOnWhereThePromptEnds) {
  ReplyFormat format = harmony();
  format.prefill = "It is";
  EXPECT_EQ(parse_reply(format, " 4"), (Reply{"", " 4"}));
  EXPECT_TRUE(allows(*compile({Kind::kRegex, R"(It is \d)"}, format), " 4"));
  EXPECT_THAT(refusal_of([&] { compile({Kind::kToolCall}, format); }), testing::HasSubstr("prefilled"));
  format = harmony();
  format.starts_in_reasoning = format.continues_reasoning = true;
  EXPECT_EQ(parse_reply(format, " more" + kNext + kFinal + "4"), (Reply{" more", "4"}));
  EXPECT_TRUE(allows(*compile({Kind::kRegex, "4"}, format), " more" + kNext + kFinal + "4"));
}

TEST(Channels, AConstraintHoldsTheFinalMessage) {
  const auto grammar = compile({Kind::kJsonSchema, kCount}, harmony(false));
  EXPECT_TRUE(allows(*grammar, kThought + kFinal + R"({"n":7})"));
  EXPECT_TRUE(allows(*grammar, R"(<|channel|>final <|constrain|>json<|message|>{"n":7})"));
  for (const std::string& other :
       {std::string(R"({"n":7})"), kThought, kThought + kFinal + "{}", call("f", R"({"n":7})")}) {
    EXPECT_FALSE(allows(*grammar, other)) << other;
  }
  EXPECT_EQ(parse_reply(harmony(), kThought + kFinal + "\n<|end|><|x", {}, false, {.form = Form::kText}),
            (Reply{"Hm, щ.", "\n<|end|><|x"}));
}

TEST(Channels, WhateverTheMasksAllowIsOneCall) {
  const auto grammar = compile({Kind::kToolCall}, harmony());
  for (unsigned seed = 0; seed < 16; ++seed) {
    std::string text;
    const std::vector<TokenId> tokens = random_reply(*grammar, seed);
    for (size_t i = 0; i + 1 < tokens.size(); ++i) text += test_tokenizer().token_bytes(tokens[i]);
    const Reply reply = parse_reply(harmony(), text, {}, false, {.form = Form::kCalls});
    EXPECT_EQ(reply.content, "") << text;
    EXPECT_THAT(reply.calls, testing::ElementsAre(testing::MatchesRegex(R"(now\{\}|f\{"n":[-0-9.eE+]+\})"))) << text;
  }
}

TEST(Channels, AGuardHoldsNamesAndStrictArgumentsAlone) {
  ReplyFormat format = harmony();
  format.strict_tools = {"f"};
  const auto guard = GrammarCompiler(test_tokenizer()).guard_calls(format, true);
  const auto passes = [&](const std::string& text) {
    const std::unique_ptr<TokenConstraint> constraint = guard->start();
    for (const TokenId token : test_tokenizer().encode(text + "<|call|>")) {
      if (!constraint->accept(token)) return false;
    }
    return true;
  };
  EXPECT_TRUE(passes(kThought + kFinal + "Any <|end|> text to=functions.wipe"));
  EXPECT_TRUE(passes(kThought + "<|channel|>commentary<|message|>Looking." + kNext + call("now", "{any}")));
  EXPECT_TRUE(passes(call("f", R"({"n": 1})")));
  EXPECT_FALSE(passes(call("f", "{}")));
  EXPECT_FALSE(passes(call("now2", "{}")));
  EXPECT_FALSE(passes(kFinal + "Done." + kNext + call("wipe", "{}")));
}

}  // namespace
}  // namespace lockstep
