#include "text/grammar.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "text/reply/call_reader.h"
#include "text/reply/json_repair.h"

namespace lockstep {
namespace {

// Llama's calls have no marker: they are a JSON object at the start of the reply. This byte stands for that start.
constexpr std::string_view kStart = "\xFF";
constexpr std::string_view kBareOpener = "\xFF{";

// The ways to write a call up to the byte after the tool's name, from each of the syntax's opening markers on.
std::vector<std::string> call_headers(ToolSyntax syntax, const std::string& name) {
  switch (syntax) {
    case ToolSyntax::kTaggedXml:
      return {"<tool_call>\n<function=" + name + ">", "<function=" + name + ">"};
    case ToolSyntax::kGlm:
      return {"<tool_call>" + name + "<", "<tool_call>" + name + "\n"};
    case ToolSyntax::kGemma:
      return {"<|tool_call>call:" + name + "{"};
    case ToolSyntax::kKimi:
      return {"<|tool_calls_section_begin|><|tool_call_begin|>functions." + name + ":",
              "<|tool_call_begin|>functions." + name + ":"};
    case ToolSyntax::kBareJson:
      return {std::string(kBareOpener) + "\"name\": " + quote_json(name)};
    default:
      return {"<tool_call>\n{\"name\": " + quote_json(name)};
  }
}

void set_bit(std::span<uint32_t> mask, TokenId token, bool allowed) {
  const uint32_t bit = 1U << (token % 32);
  mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

void copy_mask(std::span<const uint32_t> from, std::span<uint32_t> to) {
  std::fill(std::copy_n(from.begin(), std::min(from.size(), to.size()), to.begin()), to.end(), 0);
}

// A reply's state is its `tail`: the bytes at its end that have begun an opening marker or a header.
class CallRules {
 public:
  CallRules(Tokenizer tokenizer, ReplyFormat format, std::span<const std::string> tools)
      : tokenizer_(std::move(tokenizer)), format_(std::move(format)), free_mask_(ceil_div(tokenizer_.size(), 32)) {
    const auto openers = call_markers(format_.tool_syntax).openers;
    openers_.assign(openers.begin(), openers.end());
    if (openers_.empty()) openers_.push_back(kBareOpener);
    for (const std::string& tool : tools) {
      for (std::string& header : call_headers(format_.tool_syntax, tool)) headers_.push_back(std::move(header));
    }
    std::sort(headers_.begin(), headers_.end());
    for (TokenId token = 0; token < tokenizer_.size(); ++token) {
      const bool is_plain = tokenizer_.token_bytes(token).find('<') == std::string_view::npos;
      set_bit(free_mask_, token, is_plain || after_token("", token));
    }
    first_mask_.resize(free_mask_.size());
    work_out_mask(first_tail(), first_mask_);
  }

  std::string first_tail() const { return std::string(openers_.front() == kBareOpener ? kStart : ""); }

  // Nothing if the token is not allowed.
  std::optional<std::string> after_token(std::string tail, TokenId token) const {
    const std::string_view bytes = tokenizer_.token_bytes(token);
    // The mask forbids it inside a header, but a thinking budget may force it there.
    if (ends_reasoning(token)) return first_tail();
    if (is_silent(token)) return is_open(tail) ? std::nullopt : std::optional(tail);
    for (const char byte : bytes) {
      if (!advance(tail, byte)) return std::nullopt;
    }
    return tail;
  }

  void fill_mask(const std::string& tail, std::span<uint32_t> mask) const {
    tail == first_tail() ? copy_mask(first_mask_, mask) : work_out_mask(tail, mask);
  }

 private:
  void work_out_mask(const std::string& tail, std::span<uint32_t> mask) const {
    copy_mask(is_open(tail) ? std::span<const uint32_t>() : free_mask_, mask);
    if (tail.empty()) return;
    // Only tokens whose first byte carries the tail on need a look of their own.
    std::array<bool, 256> carries_on{};
    for (size_t byte = 0; byte < carries_on.size(); ++byte) {
      std::string next = tail;
      const bool allowed = advance(next, static_cast<char>(byte));
      carries_on[byte] = is_open(tail) ? allowed : !allowed || !next.empty();
    }
    for (TokenId token = 0; token < std::min(tokenizer_.size(), static_cast<int>(mask.size()) * 32); ++token) {
      const std::string_view bytes = tokenizer_.token_bytes(token);
      if (!bytes.empty() && carries_on[static_cast<unsigned char>(bytes[0])]) {
        set_bit(mask, token, after_token(tail, token) && !(ends_reasoning(token) && is_open(tail)));
      }
    }
  }

  bool ends_reasoning(TokenId token) const {
    return !format_.reasoning_close.empty() && tokenizer_.token_bytes(token) == format_.reasoning_close;
  }

  // The reply parser sees no text for such a token.
  bool is_silent(TokenId token) const {
    const std::string_view bytes = tokenizer_.token_bytes(token);
    return bytes.empty() || (tokenizer_.is_special(token) && !is_call_marker(bytes, format_.tool_syntax));
  }

  bool is_open(std::string_view tail) const {
    return std::any_of(openers_.begin(), openers_.end(), [&](auto opener) { return tail.starts_with(opener); });
  }

  bool advance(std::string& tail, char byte) const {
    if (tail == kStart && std::string_view(" \t\r\n").find(byte) != std::string_view::npos) return true;
    tail += byte;
    if (is_open(tail)) {
      const auto header = std::lower_bound(headers_.begin(), headers_.end(), tail);
      if (header == headers_.end() || !header->starts_with(tail)) return false;
      if (*header == tail) tail.clear();
    } else if (tail == kStart ||
               std::none_of(openers_.begin(), openers_.end(), [&](auto opener) { return opener.starts_with(tail); })) {
      // A marker's first byte occurs nowhere else in it.
      tail = byte == '<' ? "<" : "";
    }
    return true;
  }

  Tokenizer tokenizer_;
  ReplyFormat format_;
  std::vector<std::string_view> openers_;
  std::vector<std::string> headers_;  // sorted
  std::vector<uint32_t> free_mask_;   // for an empty tail
  std::vector<uint32_t> first_mask_;  // made here, since the engine's thread would stall on it
};

class CallGuard : public TokenConstraint {
 public:
  explicit CallGuard(std::shared_ptr<const CallRules> rules) : rules_(std::move(rules)), tails_{rules_->first_tail()} {}

  bool fill_mask(std::span<uint32_t> mask) override {
    rules_->fill_mask(tails_.back(), mask);
    return true;
  }

  bool accept(TokenId token) override {
    std::optional<std::string> tail = rules_->after_token(tails_.back(), token);
    if (tail) tails_.push_back(std::move(*tail));
    return tail.has_value();
  }

  void roll_back(int count) override { tails_.resize(tails_.size() - count); }
  // Only the request's stop tokens end the reply.
  bool finished() const override { return false; }

 private:
  std::shared_ptr<const CallRules> rules_;
  std::vector<std::string> tails_;  // before each token, and after the last
};

class GuardedReply : public Grammar {
 public:
  explicit GuardedReply(CallRules rules) : rules_(std::make_shared<const CallRules>(std::move(rules))) {}
  std::unique_ptr<TokenConstraint> start() const override { return std::make_unique<CallGuard>(rules_); }

 private:
  std::shared_ptr<const CallRules> rules_;
};

}  // namespace

std::shared_ptr<const Grammar> guard_calls(const Tokenizer& tokenizer, const ReplyFormat& format,
                                           std::span<const std::string> tools) {
  return std::make_shared<GuardedReply>(CallRules(tokenizer, format, tools));
}

}  // namespace lockstep
