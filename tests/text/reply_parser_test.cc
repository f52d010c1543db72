#include <gtest/gtest.h>

#include <ctime>

#include "base/utf8.h"
#include "text/fixtures.h"

namespace lockstep {
namespace {

using Calls = std::vector<std::string>;

constexpr std::string_view kTools = R"({
    "read": {"properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}},
    "edit": {"properties": {"old": {"type": "string"}, "new": {"type": "string"}}}})";

ReplyFormat format_of(ToolSyntax syntax) { return format_with_tools(syntax, kTools); }
ReplyFormat qwen35() { return in_open_reasoning(format_of(ToolSyntax::kTaggedXml)); }

std::string xml_call(const std::string& name, const std::string& key, const std::string& value) {
  return "<tool_call>\n<function=" + name + ">\n<parameter=" + key + ">\n" + value +
         "\n</parameter>\n</function>\n</tool_call>";
}

std::string repeat(std::string_view text, size_t count) {
  std::string repeated;
  for (size_t i = 0; i < count; ++i) repeated += text;
  return repeated;
}

TEST(Reasoning, IsKeptApartFromContent) {
  EXPECT_EQ(parse_reply(qwen35(), "Add.\n\nTwice.\n</think>\n\n  4 </think>\n"),
            (Reply{"Add.\n\nTwice.", "  4 </think>\n"}));
  EXPECT_EQ(parse_reply(qwen35(), "Still thinking </thi", {}, true), (Reply{"Still thinking </thi"}));
}

TEST(Reasoning, OpensOnlyAtTheStartOfAReply) {
  const ReplyFormat format{.reasoning_open = "<think>", .reasoning_close = "</think>"};
  EXPECT_EQ(parse_reply(format, "\n<think>\nAdd.\n</think>\n\n4"), (Reply{"Add.", "4"}));
  EXPECT_EQ(parse_reply(format, " Write <think>a</think>"), (Reply{"", " Write <think>a</think>"}));
  EXPECT_EQ(parse_reply({}, "<think>a</think> "), (Reply{"", "<think>a</think> "}));
}

TEST(ToolCalls, ACallEndsReasoningThatWasLeftOpen) {
  EXPECT_EQ(parse_reply(qwen35(), "Need the file.\n" + xml_call("read", "path", "a.c")),
            (Reply{"Need the file.", "", {R"(read{"path":"a.c"})"}}));
}

TEST(ToolCalls, TalkOfCallsInReasoningIsNoCall) {
  const std::string talk = "A call opens with <tool_call> and <function=...>.";
  EXPECT_EQ(parse_reply(qwen35(), talk + "\n</think>\n\nDone."), (Reply{talk, "Done."}));
  EXPECT_EQ(parse_reply(qwen35(), "</think>" + talk), (Reply{"", talk}));
  const std::string draft = "Perhaps " + xml_call("read", "path", "a.c");
  EXPECT_EQ(parse_reply(qwen35(), draft + "\n</think>\n\n" + xml_call("read", "path", "b.c")),
            (Reply{draft, "", {R"(read{"path":"b.c"})"}}));
}

TEST(ToolCalls, TheSchemaDecidesAnArgumentsType) {
  const std::string cases[][3] = {
      {R"({"type": ["string", "null"]})", "null", "null"},
      {R"({"type": ["string", "null"]})", "42", R"("42")"},
      {R"({"type": "string"})", "null", R"("null")"},
      {R"({"type": "string"})", "42", R"("42")"},
      {R"({"type": "string"})", "[1]", R"("[1]")"},
      {R"({"type": "string"})", "", R"("")"},
      {R"({"type": "integer"})", "42", "42"},
      {R"({"type": "integer"})", "many", R"("many")"},
      {R"({"type": "number"})", "-1.5E3", "-1.5e3"},
      {R"({"type": "boolean"})", "True", "true"},
      {R"({"type": "boolean"})", "true", "true"},
      {R"({"type": "array"})", "['a', None, {\"b\": True},]", R"(["a",null,{"b":true}])"},
      {R"({"type": ["array", "string"]})", "[draft] title", R"("[draft] title")"},
      {R"({"anyOf": [{"type": "integer"}, {"type": "null"}]})", "None", "null"},
      {R"({"enum": ["1", "2"]})", "1", R"("1")"},
      {R"({"enum": ["a", "b"]})", " a\n", R"("a")"},
      {R"({"enum": ["a", " a"]})", " a", R"(" a")"},
      {R"({"$ref": "#/$defs/id"})", "007", R"("007")"},
      {"{}", "7", "7"},
  };
  for (const auto& [schema, written, expected] : cases) {
    const std::string tools = R"({"f": {"$defs": {"id": {"type": "string"}}, "properties": {"p": )" + schema + "}}}";
    const Calls calls = {R"(f{"p":)" + expected + "}"};
    EXPECT_EQ(parse_reply(format_with_tools(ToolSyntax::kTaggedXml, tools), xml_call("f", "p", written)).calls, calls);
    const std::string glm = "<tool_call>f<arg_key>p</arg_key><arg_value>" + written + "</arg_value></tool_call>";
    EXPECT_EQ(parse_reply(format_with_tools(ToolSyntax::kGlm, tools), glm).calls, calls);
  }
}

TEST(ToolCalls, OnlyOneFramingNewlineGoesFromEachEnd) {
  EXPECT_EQ(parse_reply(qwen35(), xml_call("edit", "old", "    x = 1 \n")).calls,
            Calls{R"(edit{"old":"    x = 1 \n"})"});
  EXPECT_EQ(
      parse_reply(qwen35(), "</think>" + xml_call("edit", "old", "\n\t\"a\\n\" &amp; </parameter> </think> b\r")).calls,
      Calls{R"(edit{"old":"\n\t\"a\\n\" &amp; </parameter> </think> b\r"})"});
}

TEST(ToolCalls, EverySyntaxGivesTwoNumberedCalls) {
  const std::pair<ToolSyntax, std::string> replies[] = {
      {ToolSyntax::kTaggedXml, xml_call("read", "path", "щ.c") + "\n" + xml_call("read", "lines", "2")},
      {ToolSyntax::kTaggedJson,
       "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"щ.c\"}}\n</tool_call>\n"
       "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"lines\": 2}}\n</tool_call>"},
      {ToolSyntax::kBareJson, R"({"name": "read", "parameters": {"path": "щ.c"}}; )"
                              R"({"type": "function", "name": "read", "parameters": {"lines": 2}})"},
      {ToolSyntax::kGlm,
       "<tool_call>read\n<arg_key>path</arg_key>\n<arg_value>щ.c</arg_value>\n</tool_call>"
       "<tool_call>read<arg_key>lines</arg_key><arg_value>2</arg_value></tool_call>"},
      {ToolSyntax::kKimi,
       "<|tool_calls_section_begin|><|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>"
       "{\"path\": \"щ.c\"}<|tool_call_end|><|tool_call_begin|>functions.read:1"
       "<|tool_call_argument_begin|>{\"lines\": 2}<|tool_call_end|><|tool_calls_section_end|>"},
      {ToolSyntax::kGemma,
       "<|tool_call>call:read{path:<|\"|>щ.c<|\"|>}<tool_call|>"
       "<|tool_call>call:read{lines:2}<tool_call|>"},
      {ToolSyntax::kMistralList, R"([TOOL_CALLS] [{"name": "read", "arguments": {"path": "щ.c"}, "id": "a1B2c3D4e"}, )"
                                 R"({"name": "read", "arguments": {"lines": 2}}])"},
      {ToolSyntax::kMistral,
       R"([TOOL_CALLS]read[CALL_ID]a1B2c3D4e[ARGS]{"path": "щ.c"}[TOOL_CALLS]read[ARGS]{"lines": 2})"},
  };
  const Reply expected{"", "", {R"(read{"path":"щ.c"})", R"(read{"lines":2})"}};
  for (const auto& [syntax, text] : replies) {
    ReplyFormat format = format_of(syntax);
    EXPECT_EQ(parse_reply(format, text), expected);

    ReplyParser parser(format);
    Reply from_tokens;
    for (const TokenId token : test_tokenizer().encode(text + "<|im_end|>")) {
      from_tokens.add(parser.push(test_tokenizer(), token));
    }
    from_tokens.add(parser.finish(false));
    EXPECT_EQ(from_tokens, expected);

    format.parallel_tool_calls = false;
    EXPECT_EQ(parse_reply(format, text).calls, Calls{expected.calls[0]});
  }
}

TEST(ToolCalls, ALongArgumentStreamsAsItIsWritten) {
  for (const auto& [syntax, opening] :
       {std::pair(ToolSyntax::kTaggedXml, "<tool_call>\n<function=edit>\n<parameter=new>\n"),
        std::pair(ToolSyntax::kTaggedJson, R"(<tool_call>{"name": "edit", "arguments": {"new": ")")}) {
    ReplyParser parser(format_of(syntax));
    Reply reply;
    reply.add(parser.push(opening));
    for (size_t written = 20; written <= 20'000; written += 20) {
      reply.add(parser.push("if (a < b) return c;"));
      ASSERT_GE(reply.calls.at(0).size(), written);
    }
  }
}

TEST(ToolCalls, ALengthLimitLeavesTheCallOpen) {
  const std::string text = "</think><tool_call>\n<function=read>\n<parameter=path>\na";
  EXPECT_EQ(parse_reply(qwen35(), text, {}, true).calls, Calls{R"(read{"path":"a...)"});
  EXPECT_EQ(parse_reply(qwen35(), text, {}, false).calls, Calls{R"(read{"path":"a"})"});
}

TEST(ToolCalls, SlipsInJsonAreRepaired) {
  for (const char* text : {
           R"(<tool_call>{'name': 'read', 'arguments': {'path': 'a.c',}}</tool_call>)",
           R"(<tool_call>{"arguments": {"path": "a.c"}, "name": "read"}</tool_call>)",
           R"(<tool_call>{"name": "read", "arguments": "{\"path\": \"a.c\"}"}</tool_call>)",
           R"(<tool_call>{"name": "read", "arguments": {path: "a.c"}}}</tool_call>)",
           R"(<tool_call>{"name": "read", "arguments": {"path": "a.c"</tool_call>)",
           "<tool_call>\n```json\n{\"name\": \"read\", \"arguments\": {\"path\": \"a.c\"}}\n```\n</tool_call>",
           R"({"name": "read", "arguments": {"path": "a.c"}})",
       }) {
    EXPECT_EQ(parse_reply(format_of(ToolSyntax::kTaggedJson), text), (Reply{"", "", {R"(read{"path":"a.c"})"}}))
        << text;
  }
  const std::string unescaped = "<tool_call>{\"name\": \"edit\", \"arguments\": {\"new\": \"a\n\\d=\"b\".c\"}}";
  EXPECT_EQ(parse_reply(format_of(ToolSyntax::kTaggedJson), unescaped).calls, Calls{R"(edit{"new":"a\n\\d=\"b\".c"})"});
}

TEST(ToolCalls, SlipsInTagsAreRepaired) {
  for (const char* text : {
           "<function=edit>\n<parameter=old>\na\n</parameter>\n<parameter=new>\nb\n</parameter>\n</function>",
           "<tool_call><function=edit><parameter=old>a</parameter><parameter=new>b</parameter></tool_call>",
           "<tool_call>\n<function=edit>\n<parameter=old>\na\n<parameter=new>\nb\n</function>\n</tool_call>",
       }) {
    EXPECT_EQ(parse_reply(format_of(ToolSyntax::kTaggedXml), text), (Reply{"", "", {R"(edit{"old":"a","new":"b"})"}}));
  }
}

TEST(ToolCalls, JsonThatNamesNoToolIsContent) {
  for (const char* text : {R"({"name": "Ada", "age": 36})", R"({"n": 7})", R"(Use {"name": "read"}.)"}) {
    EXPECT_EQ(parse_reply(format_of(ToolSyntax::kBareJson), text), (Reply{"", text}));
  }
}

TEST(StopStrings, ApplyToContentAlone) {
  const std::string text = "The Question: is easy\n</think>\n\n4\nQuestion: next";
  EXPECT_EQ(parse_reply(qwen35(), text, {"Question:"}), (Reply{"The Question: is easy", "4\n"}));
  EXPECT_EQ(parse_reply({}, text, {"Question:"}), (Reply{"", "The "}));
  EXPECT_EQ(parse_reply({}, "aaab Quest", {"aab!", "Question:"}).content, "aaab Quest");
  EXPECT_EQ(parse_reply({}, "aaab!", {"aab!"}).content, "a");
  EXPECT_EQ(parse_reply(qwen35(), "</think>" + xml_call("read", "path", "a.c"), {"a.c"}).calls.size(), 1);
}

struct Stopped {
  Reply reply;
  std::string stop;
};

// Unlike parse_reply, this gives the parser control tokens.
Stopped parse_tokens(const ReplyFormat& format, std::string_view text, const std::vector<std::string>& stops) {
  ReplyParser parser(format, stops);
  Reply reply;
  for (const TokenId token : test_tokenizer().encode(text)) reply.add(parser.push(test_tokenizer(), token));
  reply.add(parser.finish(false));
  return {reply, parser.matched_stop().value_or("")};
}

TEST(StopStrings, SeeTheControlTokensThatTheySpell) {
  const std::string cases[][3] = {
      {"a<|im_start|>x", "<|im_start|>", "a"},
      {"<|im_start|>x", "<|im_start|>", ""},
      {"a <tool_<|im_start|>x", "<|im_start|>", "a <tool_"},
      {"a\n\n<|im_start|>user b", "\n<|im_start|>user", "a\n"},
      {"a<|im_start|>b<|im_start|>b<|im_start|>c", "b<|im_start|>c", "ab"},
      {"a<|im_end|><|im_end|>\n<|im_start|>x", "<|im_end|>\n<|im_start|>", "a"},
      {"xa<|im_start|>b", "ab", "x"},
  };
  const ReplyFormat may_reason{.reasoning_open = "<think>", .reasoning_close = "</think>"};
  for (const ReplyFormat& format : {ReplyFormat(), may_reason, format_of(ToolSyntax::kTaggedJson)}) {
    for (const auto& [text, stop, content] : cases) {
      const Stopped stopped = parse_tokens(format, text, {"never", stop});
      EXPECT_EQ(stopped.reply, (Reply{"", content})) << text;
      EXPECT_EQ(stopped.stop, stop) << text;
    }
  }
  EXPECT_EQ(parse_tokens(qwen35(), "a<|im_start|>b</think>c<|im_start|>d", {"<|im_start|>"}).reply, (Reply{"ab", "c"}));
}

TEST(StopStrings, ThatDoNotMatchLeaveControlTokensUnseen) {
  for (const char* stop : {"start", "<", "<|im_start|>user", "b<|im_start|>"}) {
    const Stopped stopped = parse_tokens({}, "a<|im_start|>use", {stop});
    EXPECT_EQ(stopped.reply.content, "ause") << stop;
    EXPECT_EQ(stopped.stop, "");
  }
}

TEST(StopStrings, CanBeAMarkerOfReasoningOrOfCalls) {
  const std::string call = xml_call("read", "path", "a.c");
  const std::string text = "Hm.\n</think>\n\nSo.\n" + call + "\n" + call;
  EXPECT_EQ(parse_reply(qwen35(), text, {"</think>"}), (Reply{"Hm."}));
  EXPECT_EQ(parse_reply(qwen35(), call + text, {"\n</think>"}), (Reply{call + "Hm."}));
  EXPECT_EQ(parse_reply(qwen35(), text, {"<tool_call>"}), (Reply{"Hm.", "So."}));
  EXPECT_EQ(parse_reply(qwen35(), text, {"</tool_call>"}), (Reply{"Hm.", "So.", {R"(read{"path":"a.c"})"}}));
  EXPECT_EQ(parse_reply({.reasoning_open = "<think>", .reasoning_close = "</think>"}, "<think>" + text, {"<think>"}),
            Reply());
}

TEST(StreamedText, OnlyTheSpaceThatBeginsATextIsDropped) {
  EXPECT_EQ(parse_reply({.drops_leading_space = true}, "  a b").content, " a b");
  EXPECT_EQ(parse_reply({.drops_leading_space = true}, "\n a").content, "\n a");
  EXPECT_EQ(parse_tokens({.drops_leading_space = true}, "<|im_start|> a", {}).reply.content, "a");
}

TEST(StreamedText, CharactersSplitOverTokensArriveWhole) {
  const std::vector<TokenId> tokens = test_tokenizer().encode("щ🦊");
  ASSERT_EQ(tokens.size(), 6);
  Utf8Stream stream;
  std::vector<std::string> chunks;
  for (const TokenId token : tokens) chunks.push_back(stream.push(test_tokenizer().token_bytes(token)));
  EXPECT_EQ(chunks, (std::vector<std::string>{"", "щ", "", "", "", "🦊"}));
  EXPECT_EQ(parse_reply(qwen35(), "щ🦊</think>щ🦊"), (Reply{"щ🦊", "щ🦊"}));
  EXPECT_EQ(parse_reply({}, "a\xFF\xF0\x9F").content, "a\uFFFD\uFFFD");
}

TEST(ReplyParser, TakesAboutLinearTimeByteByByte) {
  const auto cost = [](size_t count) {
    const std::clock_t start = std::clock();
    for (const char* opening : {"", "<tool_call>", "</think>", "</think><tool_call>{\"arguments\": {\"a\": \"",
                                "</think><function=f><parameter=p>[", "</think>Hm.\n{\"name\": \"read\"}"}) {
      for (const char* unit : {" ", "a", "\"", "<tool_call>", "</parameter> ", "}</tool_call>", "\n[", "\n```"}) {
        for (const ToolSyntax syntax : {ToolSyntax::kTaggedXml, ToolSyntax::kTaggedJson}) {
          ReplyParser parser(in_open_reasoning(format_of(syntax)), std::vector{repeat("a", 100) + "b"});
          for (const char byte : opening + repeat(unit, count / std::string_view(unit).size())) parser.push({&byte, 1});
          parser.finish(false);
        }
      }
    }
    return std::clock() - start;
  };
  EXPECT_LT(cost(10'000), 30 * cost(1'000));  // Quadratic work would cost a hundred times as much.
}

}  // namespace
}  // namespace lockstep
