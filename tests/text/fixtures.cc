#include "text/fixtures.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/utf8.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {
namespace {

constexpr std::string_view kOpenCall = "...";

Tokenizer make_tokenizer() {
  TokenizerSpec spec{.byte_level = true};
  for (int byte = 0; byte < 256; ++byte) spec.pieces.push_back(spell_bytes(std::string(1, static_cast<char>(byte))));
  for (const char* piece : {"{\"", "\"}", "\",", "\": ", "]}", "\n\n", ">\n", "\n</", "true", "щ", "\xF0\x9F", "n\"",
                            "</parameter>", "\n</parameter>\n"}) {
    spec.pieces.push_back(spell_bytes(piece));
  }
  const auto add = [&spec](std::initializer_list<const char*> texts, bool special) {
    for (const char* text : texts) {
      spec.added.push_back({.text = text, .id = static_cast<TokenId>(spec.pieces.size()), .special = special});
      spec.pieces.push_back(text);
    }
  };
  add({"<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"}, false);
  add({"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"}, false);
  add({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"}, true);
  add({"<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>", "<|tool_call_end|>",
       "<|tool_call_argument_begin|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|im_start|>", "<|im_end|>"},
      true);
  spec.info.eos = spec.added.back().id;
  spec.info.bos = *spec.info.eos - 1;
  return Tokenizer(std::move(spec));
}

}  // namespace

const Tokenizer& test_tokenizer() {
  static const Tokenizer tokenizer = make_tokenizer();
  return tokenizer;
}

ReplyFormat format_with_tools(ToolSyntax syntax, std::string_view tools) {
  return {.tool_syntax = syntax, .tools = std::make_shared<const Json>(parse_json(tools, "tools"))};
}

ReplyFormat in_open_reasoning(ReplyFormat format) {
  format.reasoning_open = "<think>";
  format.reasoning_close = "</think>";
  format.starts_in_reasoning = true;
  return format;
}

void Reply::add(const std::vector<ReplyEvent>& events) {
  using Kind = ReplyEvent::Kind;
  for (const ReplyEvent& event : events) {
    EXPECT_TRUE(is_valid_utf8(event.text));
    if (event.kind == Kind::kReasoning || event.kind == Kind::kContent) {
      (event.kind == Kind::kReasoning ? reasoning : content) += event.text;
      continue;
    }
    if (event.kind == Kind::kCallStart) calls.emplace_back(kOpenCall);
    ASSERT_EQ(event.call_index + 1, std::ssize(calls));
    std::string& call = calls.back();
    ASSERT_TRUE(call.ends_with(kOpenCall));
    call.insert(call.size() - kOpenCall.size(), event.text);
    if (event.kind == Kind::kCallEnd) call.resize(call.size() - kOpenCall.size());
  }
}

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << testing::PrintToString(std::tuple(reply.reasoning, reply.content, reply.calls));
}

Reply parse_reply(const ReplyFormat& format, std::string_view text, const std::vector<std::string>& stops, bool cut_off,
                  const ReplyRules& rules) {
  const auto in_pieces = [&](size_t size) {
    ReplyParser parser(format, stops, std::make_shared<const ReplyRules>(rules));
    Reply reply;
    for (size_t begin = 0; begin < text.size(); begin += size) reply.add(parser.push(text.substr(begin, size)));
    reply.add(parser.finish(cut_off));
    return reply;
  };
  Reply whole = in_pieces(text.size());
  for (const size_t size : {1, 2, 3, 7}) EXPECT_EQ(in_pieces(size), whole) << "in pieces of " << size << ": " << text;
  return whole;
}

std::vector<TokenId> allowed_tokens(TokenConstraint& constraint) {
  std::vector<uint32_t> mask(test_tokenizer().size() / 32 + 3, ~0U);  // Longer, as for a model with padded logits.
  EXPECT_TRUE(constraint.fill_mask(mask));
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < 32 * std::ssize(mask); ++token) {
    if ((mask[token / 32] >> (token % 32) & 1U) != 0) tokens.push_back(token);
  }
  return tokens;
}

bool allows(const Grammar& grammar, std::string_view text) {
  const std::unique_ptr<TokenConstraint> constraint = grammar.start();
  for (const TokenId token : test_tokenizer().encode(std::string(text) + "<|im_end|>")) {
    const std::vector<TokenId> allowed = allowed_tokens(*constraint);
    const bool is_accepted = constraint->accept(token);
    EXPECT_EQ(std::binary_search(allowed.begin(), allowed.end(), token), is_accepted) << text;
    if (!is_accepted) return false;
  }
  return constraint->finished();
}

}  // namespace lockstep
