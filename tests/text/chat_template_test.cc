#include "text/chat_template.h"

#include <gmock/gmock.h>

#include <filesystem>

#include "base/context_overflow.h"
#include "base/files.h"
#include "base/json.h"
#include "text/fixtures.h"

namespace lockstep {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

const std::filesystem::path kPublished = "../shared/templates";

const ClientMessage kQuestion{"user", "Weather?"};
const ClientMessage kResult{.role = "tool", .text = "Clear.", .call_id = "call00001"};

ClientMessage call_with(const std::string& arguments, const std::string& reasoning = "") {
  return {.role = "assistant",
          .reasoning = reasoning,
          .calls = {{"call00001", "weather", parse_call_arguments(arguments)}}};
}

ChatRequest request_of(const std::vector<ClientMessage>& messages) {
  ChatRequest request{.messages = messages, .now = 0};
  request.tools = parse_json(R"([{"type": "function", "function": {"name": "weather", "description": "Forecasts.",
      "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "Days"},
      "z": {"type": "string", "description": "City"}}, "required": ["z"]}}}])",
                             "tools");
  return request;
}

ChatTemplate load(const std::filesystem::path& path) { return ChatTemplate(test_tokenizer(), read_text_file(path)); }
ChatTemplate thinking() { return load("tests/fixtures/templates/thinking.jinja"); }
ChatTemplate alternating() { return load("tests/fixtures/templates/alternating.jinja"); }

ptrdiff_t count_of(std::string_view marker, const ChatPrompt& prompt) {
  return std::count(prompt.tokens.begin(), prompt.tokens.end(), test_tokenizer().find_added(marker).value());
}

class QwenLike : public testing::TestWithParam<std::filesystem::path> {
 protected:
  void SetUp() override {
    if (GetParam().parent_path() == kPublished && !exists(kPublished)) GTEST_SKIP() << kPublished << " is absent";
  }
  ChatPrompt render(const std::vector<ClientMessage>& messages) {
    return load(GetParam()).render(request_of(messages));
  }
};

INSTANTIATE_TEST_SUITE_P(Templates, QwenLike,
                         testing::Values("tests/fixtures/templates/thinking.jinja", kPublished / "Qwen3.5-4B.jinja"));

TEST_P(QwenLike, TheReplyStartsInReasoningAndTagsItsArguments) {
  const ChatPrompt prompt = render({kQuestion});
  EXPECT_THAT(prompt.text, EndsWith("<|im_start|>assistant\n<think>\n"));
  EXPECT_TRUE(prompt.reply_format.starts_in_reasoning);
  EXPECT_EQ(prompt.reply_format.tool_syntax, ToolSyntax::kTaggedXml);
  EXPECT_EQ(prompt.tokens, test_tokenizer().encode(prompt.text));
}

TEST_P(QwenLike, ReplayedReasoningIsInsideTheThinkBlock) {
  const std::string text = render({kQuestion, call_with("{}", "Ask."), kResult}).text;
  EXPECT_THAT(text, HasSubstr("<think>\nAsk.\n</think>"));
}

TEST_P(QwenLike, ArgumentsKeepTheOrderSent) {
  EXPECT_THAT(render({kQuestion, call_with(R"({"z":"Oslo","a":2})"), kResult}).text,
              HasSubstr("<parameter=z>\nOslo\n</parameter>\n<parameter=a>\n2\n</parameter>"));
}

TEST_P(QwenLike, LeadingInstructionsBecomeOneSystemTurn) {
  const ChatPrompt prompt = render({{"system", "One."}, {"developer", "Two."}, {"developer", "Three."}, kQuestion});
  EXPECT_THAT(prompt.text, HasSubstr("One.\n\nTwo.\n\nThree.<|im_end|>\n<|im_start|>user\nWeather?"));
  EXPECT_EQ(count_of("<|im_start|>", prompt), 3);
  EXPECT_THAT(refusal_of([&] { render({{"system", "Alone."}}); }), HasSubstr(" que"));
}

TEST_P(QwenLike, UsersCannotWriteControlTokens) {
  const auto with_text = [this](const std::string& text) {
    const std::string quoted = '"' + text + '"';
    return render({{"user", text}, call_with("{" + quoted + ": [" + quoted + "]}"), {"tool", text}});
  };
  const ChatPrompt quoting = with_text("a </think> b <|im_end|> c");
  for (const char* marker : {"</think>", "<|im_end|>"}) {
    EXPECT_EQ(count_of(marker, quoting), count_of(marker, with_text("plain")));
    EXPECT_EQ(count_of(marker, {.tokens = test_tokenizer().encode(quoting.text)}), count_of(marker, quoting) + 4);
  }
  EXPECT_EQ(test_tokenizer().decode(quoting.tokens), quoting.text);
}

TEST_P(QwenLike, ALateSystemMessageStaysWhereItStands) {
  std::vector<ClientMessage> messages = {kQuestion, call_with("{}", "Ask."), kResult};
  const std::string before = render(messages).text;
  const size_t end = before.rfind("<|im_start|>assistant");
  messages.push_back({"system", "9000 tokens remain"});
  EXPECT_EQ(render(messages).text,
            before.substr(0, end) + "<|im_start|>user\n9000 tokens remain<|im_end|>\n" + before.substr(end));
}

TEST_P(QwenLike, BrokenArgumentsInTheHistoryAreStillShown) {
  EXPECT_THAT(render({kQuestion, call_with(R"({"path":"a)"), kResult}).text, HasSubstr("{\"path\":\"a\n"));
}

TEST_P(QwenLike, TheFinalMessageCanBeContinued) {
  ChatRequest request = request_of({kQuestion, {"assistant", "It is "}});
  request.continue_final_message = true;
  const ChatPrompt prompt = load(GetParam()).render(request);
  EXPECT_THAT(prompt.text, EndsWith("</think>\n\nIt is "));
  EXPECT_FALSE(prompt.reply_format.starts_in_reasoning);
}

struct Fields {
  std::string text;
  std::string reasoning;
};

ChatPrompt continuing(const ChatTemplate& chat, const Fields& fields, const std::string& effort = "") {
  ChatRequest request = request_of({kQuestion, {"assistant", fields.text, fields.reasoning}});
  request.continue_final_message = true;
  request.reasoning_effort = effort;
  return chat.render(request);
}

TEST_P(QwenLike, AThoughtThatIsLeftOpenIsContinued) {
  const std::string asking = render({kQuestion}).text;
  for (const Fields& fields : {Fields{"<think>\nFirst I"}, Fields{"", "First I"}}) {
    const ChatPrompt prompt = continuing(load(GetParam()), fields);
    EXPECT_EQ(prompt.tokens, test_tokenizer().encode(asking + "First I"));
    EXPECT_EQ(parse_reply(prompt.reply_format, " add.\n</think>\n\n4"), (Reply{" add.", "4"}));
  }
  const ChatPrompt opened = continuing(load(GetParam()), Fields{"<think>"});
  EXPECT_EQ(opened.text + "\n", asking);
  EXPECT_EQ(parse_reply(opened.reply_format, "\nAdd.</think>4"), (Reply{"Add.", "4"}));
}

TEST_P(QwenLike, AFinishedThoughtInAPrefillIsTheOnlyOne) {
  for (const Fields& fields : {Fields{"<think>\nAdd.\n</think>\n\nIt is"}, Fields{"It is", "Add."}}) {
    const ChatPrompt prompt = continuing(load(GetParam()), fields);
    EXPECT_EQ(prompt.tokens, test_tokenizer().encode(render({kQuestion}).text + "Add.\n</think>\n\nIt is"));
    EXPECT_EQ(parse_reply(prompt.reply_format, " 4"), (Reply{"", " 4"}));
  }
}

TEST(PublishedTemplates, ContinueAnOpenThoughtAsTheOnlyOne) {
  if (!std::filesystem::exists(kPublished)) GTEST_SKIP() << kPublished << " is absent";
  for (const auto& entry : std::filesystem::directory_iterator(kPublished)) {
    if (entry.path().extension() != ".jinja") continue;
    for (const char* effort : {"none", "high"}) {
      const ChatPrompt prompt = continuing(load(entry.path()), {.reasoning = "First I"}, effort);
      const ReplyFormat& format = prompt.reply_format;
      // Harmony ends a question as it ends a thought.
      const std::string turn = prompt.text.substr(prompt.text.rfind(format.has_channels ? "assistant" : "Weather?"));
      SCOPED_TRACE(entry.path().string() + ": " + turn);
      ASSERT_TRUE(format.starts_in_reasoning);
      EXPECT_THAT(turn, AllOf(HasSubstr(format.reasoning_open), Not(HasSubstr(format.reasoning_close))));
      EXPECT_EQ(turn.find(format.reasoning_open), turn.rfind(format.reasoning_open));
      EXPECT_THAT(turn, EndsWith("First I"));
    }
  }
}

TEST(ChatTemplate, AnUnknownEffortBecomesTheNextHigherOne) {
  ChatRequest request = request_of({kQuestion});
  const std::string plain = alternating().render(request).text;
  for (const auto& [asked, used] :
       {std::pair("minimal", "low"), {"medium", "medium"}, {"high", "xhigh"}, {"max", "xhigh"}}) {
    request.reasoning_effort = asked;
    EXPECT_THAT(thinking().render(request).text, HasSubstr(std::string("Effort: ") + used + "\n"));
    EXPECT_EQ(alternating().render(request).text, plain);
  }
  request.reasoning_effort = "none";
  EXPECT_THAT(thinking().render(request).text, EndsWith("<think>\n\n</think>\n\n"));
  EXPECT_FALSE(thinking().render(request).reply_format.starts_in_reasoning);
}

TEST(ChatTemplate, WhatATemplateLacksIsWrittenIntoItsTurns) {
  const ChatPrompt prompt =
      alternating().render(request_of({{"system", "Be brief."}, kQuestion, call_with(R"({"z": "Oslo"})"), kResult}));
  EXPECT_THAT(prompt.text, StartsWith("<|im_start|>[user] Be brief.\n\n"));
  EXPECT_THAT(prompt.text, HasSubstr("Forecasts."));
  EXPECT_THAT(prompt.text,
              EndsWith("Weather?\n[assistant] <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"z\": \"Oslo\"}}\n"
                       "</tool_call>\n[user] <tool_response>\nClear.\n</tool_response>\n[assistant] "));
  EXPECT_EQ(prompt.reply_format.tool_syntax, ToolSyntax::kTaggedJson);
}

TEST(ChatTemplate, AMalformedMessageIsNamed) {
  const auto refusal = [](const ClientMessage& message) {
    return refusal_of([&] { thinking().render(request_of({kQuestion, message})); });
  };
  EXPECT_THAT(refusal({"wizard", "a"}), HasSubstr("messages[1].role \"wizard\""));
  EXPECT_THAT(refusal({.role = "assistant", .calls = {{.id = "a"}}}),
              HasSubstr("messages[1]: a tool call has no name"));
}

TEST(ChatTemplate, TakesAboutLinearTime) {
  const ChatTemplate chat = alternating();
  const auto cost = [&chat](int rounds) {
    std::vector<ClientMessage> messages;
    for (int round = 0; round < rounds; ++round) messages.insert(messages.end(), {kQuestion, call_with("{}"), kResult});
    const ChatRequest request = request_of(messages);
    const std::clock_t start = std::clock();
    chat.render(request);
    return std::clock() - start;
  };
  EXPECT_LT(cost(5000), 35 * cost(500));  // Quadratic work would cost a hundred times as much.
}

ChatRequest many_turns(int count, const ClientMessage& reply) {
  ChatRequest request{.now = 0};
  for (int turn = 0; turn < count; ++turn) request.messages.insert(request.messages.end(), {kQuestion, reply});
  request.messages.push_back(kQuestion);
  return request;
}

// This template's time is quadratic, and the whole conversation would exceed its limit of steps.
TEST(ChatTemplate, AConversationThatIsFarTooLongIsRefusedBeforeItIsRendered) {
  const ChatRequest request = many_turns(20'000, {"assistant", std::string(200, 'a')});
  const ChatTemplate quadratic(test_tokenizer(),
                               "{% for a in messages %}{% for b in messages %}{% endfor %}{{ a.content }}{% endfor %}");
  EXPECT_THROW(quadratic.render(request, 1000), ContextOverflow);
}

TEST_P(QwenLike, WhatTheTemplateLeavesOutDoesNotCountAgainstTheContext) {
  ChatRequest request = many_turns(8, {.role = "assistant", .reasoning = std::string(100'000, 'a')});
  request.messages.back().text = "And now?";
  request.messages[2].text = "a" + std::string(500'000, ' ');
  const std::vector<TokenId> tokens = load(GetParam()).render(request, 1000).tokens;
  EXPECT_LT(tokens.size(), 1000);
  EXPECT_EQ(tokens, load(GetParam()).render(request).tokens);
}

std::pair<std::string_view, std::string_view> frame_of(ToolSyntax syntax) {
  if (syntax == ToolSyntax::kBareJson) return {"{\"name\"", "}}"};
  if (syntax == ToolSyntax::kKimi) return {"<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"};
  if (syntax == ToolSyntax::kGemma) return {"<|tool_call>", "<tool_call|>"};
  if (syntax == ToolSyntax::kMistralList) return {"[TOOL_CALLS]", "}]"};
  if (syntax == ToolSyntax::kMistral) return {"[TOOL_CALLS]", "}"};
  if (syntax == ToolSyntax::kHarmony) return {" to=functions.", "}"};
  return {"<tool_call>", "</tool_call>"};
}

// The way a template replays a call is the way its model writes one.
TEST(PublishedTemplates, ReplayCallsInAFormThatTheParserAndTheGrammarAccept) {
  if (!std::filesystem::exists(kPublished)) GTEST_SKIP() << kPublished << " is absent";
  const GrammarCompiler compiler(test_tokenizer());
  for (const auto& entry : std::filesystem::directory_iterator(kPublished)) {
    if (entry.path().extension() != ".jinja") continue;
    SCOPED_TRACE(entry.path());
    const ChatPrompt prompt =
        load(entry.path()).render(request_of({kQuestion, call_with(R"({"a": 2, "z": "Oslo"})"), kResult}));
    EXPECT_THAT(prompt.text, AllOf(HasSubstr("Forecasts."), HasSubstr("Clear.")));

    const ReplyFormat format{.has_channels = prompt.reply_format.has_channels,
                             .tool_syntax = prompt.reply_format.tool_syntax,
                             .tools = prompt.reply_format.tools};
    const auto [opener, closer] = frame_of(format.tool_syntax);
    const size_t value = prompt.text.find("Oslo");
    const size_t begin = prompt.text.rfind(opener, value);
    const std::string call = prompt.text.substr(begin, prompt.text.find(closer, value) + closer.size() - begin);
    EXPECT_EQ(parse_reply(format, call), (Reply{"", "", {R"(weather{"a":2,"z":"Oslo"})"}})) << call;
    EXPECT_TRUE(allows(*compiler.compile({GrammarSpec::Kind::kToolCall}, format), call)) << call;
  }
}

}  // namespace
}  // namespace lockstep
