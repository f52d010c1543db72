// How a reply is read when it has a constraint or a prefill.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "text/fixtures.h"

namespace lockstep {
namespace {

using Form = ReplyRules::Form;
using Texts = std::vector<std::string>;

class OneOf : public TextMatcher {
 public:
  explicit OneOf(Texts texts) : texts_(std::move(texts)) {}

  void append(std::string_view bytes) override { text_ += bytes; }
  std::string fault() override { return std::ranges::count(texts_, text_) > 0 ? "" : "it is none of them"; }

 private:
  Texts texts_;
  std::string text_;
};

TextMatcherMaker one_of(const Texts& texts) {
  return [texts] { return std::make_unique<OneOf>(texts); };
}

ReplyFormat with_tools(ToolSyntax syntax) { return format_with_tools(syntax, R"({"f": {}})"); }

Reply parse(const ReplyFormat& format, std::string_view text, const ReplyRules& rules, const Texts& stops = {}) {
  return parse_reply(format, text, stops, false, rules);
}

constexpr std::string_view kTaggedCall = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>";
constexpr std::string_view kBareCall = R"({"name": "f", "parameters": {"a": 1}})";
const Reply kCalled{"", "", {R"(f{"a":1})"}};

TEST(Answers, AreContentWhateverTheyHold) {
  for (const ToolSyntax syntax : {ToolSyntax::kTaggedJson, ToolSyntax::kTaggedXml, ToolSyntax::kGemma}) {
    for (const char* answer : {R"({"name": "f", "arguments": {}})", R"({"a": "<tool_call>{'name': 'f'}</think>"})",
                               R"(["<function=f></function>", "<|tool_call>call:f{}"])"}) {
      EXPECT_EQ(parse(with_tools(syntax), answer, {.form = Form::kJson}), (Reply{"", answer}));
    }
  }
  EXPECT_EQ(parse(with_tools(ToolSyntax::kTaggedJson), kTaggedCall, {.form = Form::kJson}), kCalled);
}

TEST(Answers, ThatLookLikeACallAreOneOnlyIfTheyDoNotFit) {
  const ReplyFormat llama = with_tools(ToolSyntax::kBareJson);
  const std::string call(kBareCall);
  EXPECT_EQ(parse(llama, call, {Form::kJson, one_of({call})}), (Reply{"", call}));
  EXPECT_EQ(parse(llama, call, {Form::kJson, one_of({R"({"name": "f", "stars": 1})"})}), kCalled);
  EXPECT_EQ(parse(llama, call, {Form::kAnyJsonObject, one_of({call})}), kCalled);
  EXPECT_EQ(parse(llama, call, {Form::kAnyJsonObject, one_of({call}), {{"f", one_of({"{}"})}}}), (Reply{"", call}));
  const std::string longer = R"({"name": "f", "parameters": {}, "b": 1})";
  EXPECT_EQ(parse(llama, longer, {Form::kAnyJsonObject, one_of({longer})}), (Reply{"", longer}));

  const ReplyFormat qwen = with_tools(ToolSyntax::kTaggedJson);
  const std::string tagged(kTaggedCall);
  EXPECT_EQ(parse(qwen, tagged, {Form::kText, one_of({tagged})}), (Reply{"", tagged}));
  EXPECT_EQ(parse(qwen, tagged, {Form::kText, one_of({tagged + "!"})}), kCalled);
}

TEST(Answers, ThatAreTextComeThroughByteForByte) {
  ReplyFormat format = in_open_reasoning(with_tools(ToolSyntax::kTaggedXml));
  format.after_reasoning = "\n\n";
  for (const std::string answer : {"\n\n a \n", "", "<think>a</think>", "a <tool_call>\n<function=f>\n</function>"}) {
    const std::string text = "Hm <tool_call>.</think>\n\n" + answer;
    EXPECT_EQ(parse(format, text, {Form::kText, one_of({answer})}), (Reply{"Hm <tool_call>.", answer}));
  }
  format.starts_in_reasoning = false;
  EXPECT_EQ(parse(format, " <think>a", {.form = Form::kText}), (Reply{"", " <think>a"}));
  EXPECT_EQ(parse(format, "\n<think>a</think>\n\nb", {.form = Form::kText}), (Reply{"a", "b"}));
}

TEST(Answers, AreCheckedAtTheirEnd) {
  const ReplyRules rules{Form::kJson, one_of({"[1]"})};
  EXPECT_EQ(parse({.prefill = "["}, "1]", rules).content, "1]");
  EXPECT_EQ(parse_reply({}, "[2", {}, true, rules).content, "[2");
  EXPECT_THAT(refusal_of([&] { parse({}, "[2]", rules); }), testing::HasSubstr("it is none of them"));
  EXPECT_THAT(refusal_of([&] { parse(in_open_reasoning({}), "Hm", rules); }),
              testing::HasSubstr("inside its reasoning"));
}

TEST(Answers, AreNotCutShortByAStopString) {
  const ReplyFormat format = in_open_reasoning(with_tools(ToolSyntax::kTaggedJson));
  const Texts stops = {"</think>", "<tool_call>", "}", "b", ";;"};
  EXPECT_EQ(parse(format, R"(Hm</think>{"a": "b"})", {.form = Form::kJson}, stops), (Reply{"Hm", R"({"a": "b"})"}));
  EXPECT_EQ(parse(format, "</think>" + std::string(kTaggedCall), {.form = Form::kCalls}, stops), kCalled);
  const ReplyRules rules{Form::kText, one_of({"ab;", "ab;;;c"})};
  EXPECT_EQ(parse(format, "</think>ab;;;c", rules, stops).content, "ab;");
}

TEST(Answers, MayEndOnlyWhereTheyAreComplete) {
  ReplyParser parser({}, {}, std::make_shared<const ReplyRules>(ReplyRules{Form::kText, one_of({"a", "aéb"})}));
  std::vector<bool> may_end = {parser.may_end()};
  for (const char byte : std::string("aéb")) {
    parser.push({&byte, 1});
    may_end.push_back(parser.may_end());
  }
  EXPECT_EQ(may_end, (std::vector{false, true, false, false, true}));
}

TEST(StrictTools, ACallThatNoGrammarGuardedIsChecked) {
  const ReplyFormat format = with_tools(ToolSyntax::kTaggedJson);
  const std::string fenced = "```json\n" + std::string(kBareCall) + "\n```";
  EXPECT_EQ(parse(format, fenced, {.match_arguments = {{"f", one_of({R"({"a":1})"})}}}), kCalled);
  EXPECT_THAT(refusal_of([&] {
                parse(format, "So:\n" + fenced, {.match_arguments = {{"f", one_of({"{}"})}}});
              }),
              testing::HasSubstr("strict tool \"f\""));
}

TEST(Prefill, IsNotRepeatedWhereverItEnds) {
  for (const std::string text :
       {"So \n <tool_x> ```\nand", R"({"name": "f", "stars": 3})", "A\n{\"name\": \"f\"} is"}) {
    for (size_t size = 0; size <= text.size(); ++size) {
      ReplyFormat format = with_tools(ToolSyntax::kTaggedJson);
      format.prefill = text.substr(0, size);
      EXPECT_EQ(parse_reply(format, text.substr(size) + ".", {"So"}).content,
                size == 0 && text[0] == 'S' ? "" : text.substr(size) + ".");
    }
  }
}

TEST(Prefill, ACallThatItLeavesOpenIsReportedWhole) {
  const std::string text = "So.\n" + std::string(kTaggedCall);
  for (size_t size = 3; size <= text.size(); ++size) {
    ReplyFormat format = with_tools(ToolSyntax::kTaggedJson);
    format.prefill = text.substr(0, size);
    const bool is_complete = size > text.rfind('}');
    EXPECT_EQ(parse_reply(format, text.substr(size)), is_complete ? Reply() : kCalled) << format.prefill;
  }
}

TEST(Prefill, CountsTowardsTheAnswer) {
  const ReplyRules rules{Form::kText, one_of({"ab", "a;b;c", "a;b"})};
  EXPECT_EQ(parse({.prefill = "a"}, ";b;c", rules, {";"}).content, ";b");
}

}  // namespace
}  // namespace lockstep
