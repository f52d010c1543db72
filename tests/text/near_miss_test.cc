// Calls as models really write them, and text that only looks like one.
#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/strings.h"
#include "text/fixtures.h"
#include "text/reply/call_markers.h"

namespace lockstep {
namespace {

using Calls = std::vector<std::string>;

constexpr ToolSyntax kSyntaxes[] = {ToolSyntax::kTaggedJson, ToolSyntax::kTaggedXml, ToolSyntax::kBareJson,
                                    ToolSyntax::kGlm,        ToolSyntax::kKimi,      ToolSyntax::kGemma};
constexpr const char* kRead = R"(read{"path":"a.c"})";
constexpr const char* kJsonCall = R"({"name": "read", "arguments": {"path": "a.c"}})";

// @ stands for Gemma's quote, and $ for a call as JSON.
std::string spelt(std::string_view text) { return replace_all(replace_all(text, "@", "<|\"|>"), "$", kJsonCall); }

Reply parse(ToolSyntax syntax, std::string_view text, bool cut_off = false) {
  const ReplyFormat format = format_with_tools(syntax, R"({
      "read": {"properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}, "list": {}, "a b>é": {}})");
  return parse_reply(format, spelt(text), {}, cut_off);
}

void expect_calls(ToolSyntax syntax, std::initializer_list<const char*> texts, const Calls& calls = {kRead}) {
  for (const char* text : texts) EXPECT_EQ(parse(syntax, text), (Reply{"", "", calls})) << text;
}

std::string canonical_call(ToolSyntax syntax, const std::string& name, const std::string& path) {
  const std::string arguments = R"({"path": )" + dump_json(path) + "}";
  const std::string named = R"({"name": )" + dump_json(name);
  switch (syntax) {
    case ToolSyntax::kTaggedXml:
      return "<tool_call>\n<function=" + name + ">\n<parameter=path>\n" + path +
             "\n</parameter>\n</function>\n</tool_call>";
    case ToolSyntax::kGlm:
      return "<tool_call>" + name + "<arg_key>path</arg_key><arg_value>" + path + "</arg_value></tool_call>";
    case ToolSyntax::kGemma:
      return "<|tool_call>call:" + name + "{path:<|\"|>" + path + "<|\"|>}<tool_call|>";
    case ToolSyntax::kKimi:
      return "<|tool_calls_section_begin|><|tool_call_begin|>functions." + name + ":0<|tool_call_argument_begin|>" +
             arguments + "<|tool_call_end|><|tool_calls_section_end|>";
    case ToolSyntax::kBareJson:
      return named + R"(, "parameters": )" + arguments + "}";
    default:
      return "<tool_call>\n" + named + R"(, "arguments": )" + arguments + "}\n</tool_call>";
  }
}

TEST(NearMisses, WrappedJsonIsACallInEverySyntax) {
  for (const ToolSyntax syntax : kSyntaxes) {
    expect_calls(syntax, {"$",
                          "```json\n$\n```",
                          "```\n$\n```\n",
                          "```JSON\n$",
                          "<tools>\n$\n</tools>",
                          "[$]",
                          "```xml\n<tools>$</tools>\n```",
                          "<function_call>$</function_call>",
                          "<|python_tag|>$",
                          "<tool_call>$</tool_call>",
                          R"(<function name="read" arguments='{"path": "a.c"}'/>)",
                          R"(<function><name>read</name><arguments>{"path": "a.c"}</arguments></function>)",
                          "[TOOL_CALLS][$]",
                          R"({"type": "function", "function": $})",
                          R"({"tool_calls": [{"id": "1", "function": $}]})",
                          R"([read(path="a.c")])",
                          R"(<function=read>{"path": "a.c"}</function>)",
                          "```tool_code\nread(path='a.c')\n```",
                          R"({"tool": "read", "args": {"path": "a.c"}})",
                          "{“name”: “read”, “arguments”: {“path”: “a.c”}}",
                          R"({"name": "functions.read", "arguments": {"path": "a.c"}, "id": 7})",
                          R"({"parameters": {"path": "a.c"}, "name": "read"})",
                          R"({"name": "read", "arguments": {"path": "a.c}})"});
    expect_calls(syntax, {"[$, $]", "$\n$", "```json\n$\n```\n\n```json\n$\n```", "<tools>$</tools><tools>$</tools>"},
                 {kRead, kRead});
    const std::string own = canonical_call(syntax, "read", "a.c");
    EXPECT_EQ(parse(syntax, "So:\n```xml\n" + own + "\n```"), (Reply{"", "So:", {kRead}})) << own;
  }
}

TEST(NearMisses, InTaggedJson) {
  expect_calls(
      ToolSyntax::kTaggedJson,
      {"<tool_call>\n<tool_call>\n$\n</tool_call>", "<tool_call>\n$\n<tool_call>", "<tool_call>[$]</tool_call>",
       "<tool_call>\n{$}\n</tool_call>", "$\n</tool_call>", R"(<tool_call>{"name": "read", "path": "a.c"})",
       "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a.c}}\n</tool_call>",
       "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a.c\n</tool_call>",
       "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a.c'}}\n</tool_call>",
       R"(<tool_call>{name: read, arguments: {path: """a.c"""}}</tool_call>)",
       R"(<tool_call>{"name": "read", "arguments": [{"path": "a.c"}]}</tool_call>)",
       R"(<tool_call>read({"path": "a.c"})</tool_call>)", "<tool_call>read\n{\"path\": \"a.c\"}\n</tool_call>",
       "<tool_call>\n<function=read>\n<parameter=path>\na.c\n</parameter>\n</function>\n</tool_call>"});
  expect_calls(
      ToolSyntax::kTaggedJson,
      {"<tool_call>$<tool_call>$",
       "<tool_call>{\"name\": \"read\", \"arguments\": {\"path\": \"a.c}}</tool_call>\n<tool_call>$</tool_call>"},
      {kRead, kRead});
  expect_calls(ToolSyntax::kTaggedJson,
               {R"(<tool_call>{"name": "list"}</tool_call>)", R"(<tool_call>{"name": "list", "arguments": null})",
                R"(<tool_call>{"name": "list"</tool_call>)", "<tool_call>list()</tool_call>"},
               {"list{}"});
}

TEST(NearMisses, InQwensTags) {
  expect_calls(
      ToolSyntax::kTaggedXml,
      {"<tool_call>\n<function=read>\n<parameter=path>\na.c\n</tool_call>",
       "<tool_call>\n<function=read>\n<parameter=path>\na.c\n",
       "<tool_call>\n<function=read>\n<parameter=path>\na.c\n</param",
       "<tool_call>\n<function=read>\n<parameter=path>\na.c\n</parameter\n</function>\n</tool_call>",
       "<tool_call>\n<function=read>\n<parameter=path>\na.c\n</path>\n</function>\n</tool_call>",
       "<tool_call>\n<function=read>\n<parameter=path>\na.c\n</parameter>\n</parameter>\n</function>",
       "<tool_call>\n<function=read>\n<path>a.c</path>\n</function>\n</tool_call>",
       "<tool_call>\n<function=read\n<parameter=path\na.c\n</parameter>\n</function>\n</tool_call>",
       R"(<tool_call><function="read"><parameter="path">a.c</parameter></function></tool_call>)",
       R"(<function name="read"><parameter name='path'>a.c</parameter></function>)",
       R"(<function_calls><invoke name="read"><parameter name="path">a.c</parameter></invoke></function_calls>)",
       "<tool_call>\nread\n<parameter=path>\na.c\n</parameter>\n</function>\n</tool_call>"});
  expect_calls(ToolSyntax::kTaggedXml,
               {"<tool_call>\n<function=read>\n<parameter=path>\na.c\n</tool_call>\n<tool_call>\n<function=read>\n"
                "<parameter=path>\na.c\n</parameter>\n</function>\n</tool_call>",
                "<function=read>\n<parameter=path>\na.c\n<function=read>\n<parameter=path>\na.c\n</parameter>"},
               {kRead, kRead});
  EXPECT_EQ(parse(ToolSyntax::kTaggedXml, "<function=read>\n<parameter=path>\na.c\n</parameter>\nDone.</tool_call>"),
            (Reply{"", "Done.", {kRead}}));
}

TEST(NearMisses, InGlmsTags) {
  expect_calls(ToolSyntax::kGlm, {"<tool_call>read<arg_key>path</arg_key><arg_value>a.c</tool_call>",
                                  "<tool_call>read\n<arg_key>path</arg_key>\n<arg_value>a.c\n</tool_call>",
                                  "<tool_call>read<arg_key>path</arg_key>a.c</arg_value></tool_call>",
                                  "<tool_call>read<arg_key>path<arg_value>a.c</arg_value>",
                                  "<tool_call>read<arg_key>path</arg_key><arg_value>a.c</arg_key></tool_call>",
                                  R"(<tool_call>read{"path": "a.c"}</tool_call>)", R"(<tool_call>read(path="a.c"))"});
  expect_calls(ToolSyntax::kGlm,
               {"<tool_call>read<arg_key>path</arg_key><arg_value>a.c<arg_key>lines</arg_key><arg_value>2"},
               {R"(read{"path":"a.c","lines":2})"});
  expect_calls(ToolSyntax::kGlm, {"<tool_call>list", "<tool_call>list</tool_call>"}, {"list{}"});
}

TEST(NearMisses, InGemmasAndKimisSyntaxes) {
  expect_calls(
      ToolSyntax::kGemma,
      {"<|tool_call>call:read(path:@a.c@)<tool_call|>", R"(<|tool_call>call:read(path="a.c")<tool_call|>)",
       "<|tool_call>call:read[path=@a.c@]<tool_call|>", R"(<|tool_call>call:read({"path": "a.c"})<tool_call|>)",
       "<|tool_call>:read{path:'a.c'}<tool_call|>", "<|tool_call>read{path:a.c}", "call:read{path:@a.c@}",
       "<|tool_call>call:read{path:@a.c}<tool_call|>", "<|tool_call>call:read{path:@a.c\"}<tool_call|>",
       "<|tool_call>call:read{path:a.c@}<tool_call|>", "<|tool_call>call:read{path:\"a.c@}<tool_call|>",
       "<|tool_call>call:read{path:@a.c@<tool_call|>", "<|tool_call>call:read{path=@a.c@}<tool_call|>",
       "<|tool_call>call:google:mcp:read{path:@a.c@}<tool_call|>"});
  expect_calls(ToolSyntax::kGemma, {"<|tool_call>call:read{path:@a.c}<tool_call|><|tool_call>call:read{path:@a.c@}"},
               {kRead, kRead});
  expect_calls(ToolSyntax::kGemma, {R"x(<|tool_call>call:read(path="f(\"a\")", lines=(1, 2), x=g(1))<tool_call|>)x"},
               {R"x(read{"path":"f(\"a\")","lines":[1,2],"x":"g(1)"})x"});
  expect_calls(ToolSyntax::kKimi,
               {R"(<|tool_call_begin|>functions.read:0{"path": "a.c"})", R"(functions.read:0 {"path": "a.c"})",
                R"(<|tool_call_begin|> read:12 <|tool_call_argument_begin|> {"path": "a.c"<|tool_call_end|>)",
                "<|tool_call_begin|>functions.read<|tool_call_argument_begin|>```json\n{\"path\": \"a.c\"}\n```",
                R"(<|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>{"path": "a.c}<|tool_call_end|>)"});
}

TEST(NearMisses, QuotesComeOrGoWhereOnlyThatFitsTheSchema) {
  expect_calls(ToolSyntax::kGemma,
               {"<|tool_call>call:read{path:10115,lines:@2@,(a)b):@3@}",
                R"x({"name": "read", "arguments": {"path": 10115, "lines": "2", "(a)b)": "3"}})x"},
               {R"x(read{"path":"10115","lines":2,"(a)b)":"3"})x"});
  expect_calls(ToolSyntax::kBareJson,
               {R"({"name": "read", "parameters": {"path": [1, {"lines": "2"}], "lines": "2,}"}})"},
               {R"(read{"path":[1,{"lines":"2"}],"lines":"2,}"})"});
}

TEST(NearMisses, AfterProseAnUnmarkedCallMustEndTheReply) {
  for (const ToolSyntax syntax : kSyntaxes) {
    for (const char* call : {"\n```json\n$\n```\n", "\n\n$", " <tools>$</tools>"}) {
      EXPECT_EQ(parse(syntax, std::string("I will look.") + call), (Reply{"", "I will look.", {kRead}})) << call;
      const std::string example = std::string("For example:") + call + "\nThat is all.";
      EXPECT_EQ(parse(syntax, example), (Reply{"", spelt(example)}));
      EXPECT_EQ(parse(syntax, std::string("So:") + call, true), (Reply{"", spelt(std::string("So:") + call)}));
    }
  }
  EXPECT_EQ(parse(ToolSyntax::kTaggedJson, "So:\n```json\n$\n```\n<tool_call>$</tool_call>"),
            (Reply{"", spelt("So:\n```json\n$\n```"), {kRead}}));
  EXPECT_EQ(parse(ToolSyntax::kTaggedJson, "```c\nint x;\n```\n<tool_call>$</tool_call>"),
            (Reply{"", "```c\nint x;\n```", {kRead}}));
}

TEST(NearMisses, WhatOnlyLooksLikeACallIsContent) {
  for (const ToolSyntax syntax : kSyntaxes) {
    for (const char* text : {R"({"name": "read", "stars": 3})", "```json\n{\"name\": \"wipe\", \"arguments\": {}}\n```",
                             R"({"name": "read", "description": "Reads.", "parameters": {}})", "[read](http://a)",
                             R"({"parameters": {"a": 1}, "name": "Ada"})", "```python\nread(path='a.c')\n```",
                             "Use the `<function=read>` tag.", "<tools> are listed. <tool_call> opens one.",
                             "read(path='a.c') reads.", "call: me\n\n[1] é <", "```\nread the file\n```"}) {
      EXPECT_EQ(parse(syntax, text), (Reply{"", text}));
    }
  }
}

TEST(NearMisses, ALengthLimitLeavesNoMarkupInTheContent) {
  for (const ToolSyntax syntax : {ToolSyntax::kTaggedJson, ToolSyntax::kTaggedXml, ToolSyntax::kGemma}) {
    const std::string call = canonical_call(syntax, "read", "a.c");
    for (size_t size = call.find('>') + 1; size < call.size(); ++size) {
      EXPECT_EQ(parse(syntax, "So.\n" + call.substr(0, size), true).content, "So.") << call.substr(0, size);
    }
  }
}

TEST(CanonicalCalls, MayQuoteWholeCallsAndHaveAnyName) {
  for (const ToolSyntax syntax : kSyntaxes) {
    EXPECT_EQ(parse(syntax, canonical_call(syntax, "a b>é", "x")).calls, Calls{R"(a b>é{"path":"x"})"});
    for (const ToolSyntax quoted : kSyntaxes) {
      if (quoted == ToolSyntax::kGemma && syntax == quoted) continue;
      const std::string inner = canonical_call(quoted, "read", "b.c");
      for (const std::string& path : {inner, "Write\n" + inner + "\n" + inner + "\nand wait."}) {
        const std::string call = canonical_call(syntax, "read", path);
        const std::string read = R"(read{"path":)" + dump_json(path) + "}";
        EXPECT_EQ(parse(syntax, call + "\n" + call), (Reply{"", "", {read, read}})) << call;
      }
    }
  }
}

std::string random_markup(std::mt19937& random, int most_pieces) {
  static const std::vector<std::string_view> kPieces = split(
      "<tool_call>~</tool_call>~<function=read>~</function>~<parameter=path>~<parameter=lines>~</parameter>~<arg_key>~"
      "</arg_key>~<arg_value>~</arg_value>~<|tool_call>~<tool_call|>~call:read~<|\"|>~<|tool_call_begin|>~"
      "<|tool_call_end|>~functions.read:0~{\"name\": \"read\", \"arguments\": ~{\"arguments\": ~\"name\"~read~path~"
      "```~```json~<tools>~</think>~<think>~{~}~[~]~(~)~\"~'~“~”~\\~\\u00~:~,~=~\n~\n~ ~<~>~</~é~1~null~x",
      '~');
  std::string text;
  for (auto count = random() % most_pieces; count > 0; --count) text += kPieces[random() % kPieces.size()];
  return text;
}

TEST(CanonicalCalls, AreReadBackExactlyWhateverAStringHolds) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const std::string path = random_markup(random, 10);
    for (const ToolSyntax syntax : kSyntaxes) {
      const auto holds = [&](std::string_view ender) { return ("\n" + path).find(ender) != std::string::npos; };
      if (std::ranges::any_of(value_enders(syntax), holds)) continue;
      if (syntax == ToolSyntax::kTaggedXml && std::ranges::any_of(kQwenTags.followers, holds)) continue;
      ReplyFormat format = format_with_tools(syntax, R"({"read": {"additionalProperties": {"type": "string"}}})");
      const std::string call = canonical_call(syntax, "read", path);
      const std::string read = R"(read{"path":)" + dump_json(path) + "}";
      const Reply expected{"", "", {read, read}};
      ASSERT_EQ(parse_reply(format, call + call, {}, false, {.form = ReplyRules::Form::kCalls}), expected) << call;
      format.strict_tools = {"read"};
      ASSERT_EQ(parse_reply(format, call + call), expected) << call;
    }
  }
}

TEST(AnyReply, IsReadAlikeInAnyPiecesAndItsArgumentsAreAnObject) {
  std::mt19937 random(2);
  int calls = 0;
  for (int round = 0; round < 500; ++round) {
    for (const ToolSyntax syntax : kSyntaxes) {
      const std::string call = canonical_call(syntax, "read", "a.c");
      const std::string text =
          random_markup(random, 3) + call.substr(0, random() % call.size()) + random_markup(random, 16);
      ReplyFormat format = format_with_tools(syntax, R"({"read": {"properties": {"lines": {"type": "array"}}}})");
      if (round % 4 == 0) format = in_open_reasoning(format);
      parse_reply(format, text, {"x1"}, true);
      for (const std::string& read : parse_reply(format, text).calls) {
        ASSERT_TRUE(Json::accept(read.substr(read.find('{')))) << text << " gave " << read;
        ++calls;
      }
    }
  }
  EXPECT_GT(calls, 1000);
}

}  // namespace
}  // namespace lockstep
