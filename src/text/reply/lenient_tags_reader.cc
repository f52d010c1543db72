// Arguments between tags, as a model writes them freely: a closing tag may be missing, and a value may quote tags.
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/strings.h"
#include "text/reply/call_reader.h"
#include "text/reply/lookahead.h"
#include "text/reply/typed_value.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;

constexpr std::string_view kQwenKeyTag = "<parameter";

class LenientTagsReader : public CallReader {
 public:
  LenientTagsReader(const ArgumentTags& tags, const ParameterTypes& types, int& searches_left)
      : tags_(tags), types_(types), searches_left_(searches_left), arguments_(types, Spelling::kLenient) {}

  bool read(ReplyInput& input, std::string& json) override {
    Answer answer = Answer::kYes;
    while (answer == Answer::kYes) answer = in_value_ ? read_value(input, json) : read_key(input, json);
    if (answer == Answer::kNotYet) return false;
    arguments_.close(json);
    return true;
  }

 private:
  // What a place in a value looks like.
  enum class Sign : uint8_t {
    kText,
    kEnd,
    kLikelyEnd,   // the end, unless the value is properly closed further on
    kLikelyText,  // text, which may run on over closing tags if it opens as many
  };

  bool is_qwen() const { return tags_.value_open.empty(); }
  std::string_view key_tag() const { return is_qwen() ? kQwenKeyTag : tags_.key_open; }

  static std::string_view unquoted(std::string_view key) {
    key = trim(key);
    const bool is_quoted = key.size() >= 2 && (key[0] == '"' || key[0] == '\'') && key.back() == key[0];
    return is_quoted ? key.substr(1, key.size() - 2) : key;
  }

  // Moves on to the key's value.
  std::optional<std::string> take_key(Lookahead& look) const {
    if (!look.skip(key_tag())) return std::nullopt;
    if (is_qwen()) {
      if (!look.skip_any({"=", " name=", " name =", " =", ":", " "})) return std::nullopt;
      const std::string_view key = look.take_until(">\n");
      if (!look.skip(">") && !look.at("\n")) return std::nullopt;
      look.skip_any({"\n", "\r\n"});
      return std::string(types_.lists(key) ? key : unquoted(key));
    }
    const std::string_view key = look.take_until("<\n");
    look.skip_spaces();
    const bool is_closed = look.skip_any({tags_.key_close, tags_.value_close});
    look.skip_spaces();
    if (!look.skip(tags_.value_open) && !is_closed) return std::nullopt;
    return std::string(types_.lists(key) ? key : unquoted(key));
  }

  // <path> in place of <parameter=path>
  std::optional<std::string> take_own_tag(Lookahead& look) const {
    if (!is_qwen() || !look.skip("<")) return std::nullopt;
    const std::string key(look.take_while(is_name_byte));
    if (!types_.lists(key) || keys_.contains(key) || !look.skip(">")) return std::nullopt;
    look.skip("\n");
    return key;
  }

  // kNo ends the arguments.
  Answer read_key(ReplyInput& input, std::string& json) {
    if (!input.skip_spaces()) return Answer::kNotYet;
    if (const Answer doubled = input.skip(tags_.value_close); doubled != Answer::kNo) return doubled;
    Lookahead look(input);
    const bool is_own_tag = !look.at(key_tag());
    const std::optional<std::string> key = is_own_tag ? take_own_tag(look) : take_key(look);
    if (const Answer answer = look.answer(key.has_value()); answer != Answer::kYes) return answer;
    input.take(look.position());
    keys_.insert(*key);
    own_close_ = "</" + *key + ">";
    has_own_tags_ = is_own_tag;
    arguments_.begin_value(*key, json);
    in_value_ = true;
    return Answer::kYes;
  }

  // Whether the rest of a call follows.
  bool call_goes_on(Lookahead& look) const {
    const size_t begin = look.position();
    look.skip_spaces();
    const bool goes_on = look.at_end() || look.at_any({key_tag(), tags_.value_close, "<tool_call>", "<function="}) ||
                         look.at_any({"</function>", "</tool_call>", "</invoke>"}) ||
                         (has_own_tags_ && take_own_tag(look));
    look.move_to(begin);
    return goes_on;
  }

  bool skip_wrong_close(Lookahead& look) const {
    if (look.skip(own_close_)) return true;
    return is_qwen() ? look.skip_any({"</parameters>", "</param>", "</parameter"})
                     : look.skip_any({tags_.key_close, "</arg_value"});
  }

  // Leaves `look` after what the end would consume.
  Sign read_sign(Lookahead& look) const {
    look.skip(tags_.framing);
    const size_t begin = look.position();
    if (look.at_end()) return Sign::kEnd;
    if (look.skip(tags_.value_close)) return call_goes_on(look) ? Sign::kEnd : Sign::kLikelyEnd;
    if (skip_wrong_close(look) && call_goes_on(look)) return has_own_tags_ ? Sign::kEnd : Sign::kLikelyEnd;
    look.move_to(begin);
    if (look.skip("</")) {
      look.take_while(is_name_byte);
      if (look.at_end() && tags_.value_close.starts_with(look.since(begin))) return Sign::kEnd;
    }
    look.move_to(begin);
    if (!is_qwen()) look.skip("\n");
    const Sign sign = sign_of_tag(look);
    look.move_to(begin);
    return sign;
  }

  Sign sign_of_tag(Lookahead& look) const {
    if (look.at("</tool_call>")) return Sign::kLikelyEnd;
    if (is_qwen() && look.skip_any({"</function>", "</invoke>"})) {
      return call_goes_on(look) ? Sign::kLikelyEnd : Sign::kText;
    }
    if (look.at("<tool_call>") || (is_qwen() && look.at("<function="))) return Sign::kLikelyEnd;
    const std::optional<std::string> key = take_key(look);
    if (!key) return Sign::kText;
    const bool is_expected = !keys_.contains(*key) && (types_.lists(*key) || !types_.lists_any());
    return is_expected ? Sign::kLikelyEnd : Sign::kLikelyText;
  }

  // The offset of the closing tag that matches no opening tag after `from`. The input has ended.
  std::optional<size_t> find_proper_close(const ReplyInput& input, size_t from) {
    if (searches_left_ == 0) return std::nullopt;
    const std::string_view text = input.rest();
    const std::string_view opener = is_qwen() ? kQwenKeyTag : tags_.value_open;
    int depth = 0;
    for (size_t at = text.find('<', from); at != std::string_view::npos; at = text.find('<', at + 1)) {
      const char before = at == 0 ? last_byte_ : text[at - 1];
      const bool is_mentioned = std::string_view(" `'\"").find(before) != std::string_view::npos;
      if (text.substr(at).starts_with(opener) && !is_mentioned) ++depth;
      if (!text.substr(at).starts_with(tags_.value_close)) continue;
      Lookahead look(input, at + tags_.value_close.size());
      if (depth > 0) {
        --depth;
      } else if (call_goes_on(look)) {
        return at;
      }
    }
    --searches_left_;
    return std::nullopt;
  }

  void append(std::string_view text, std::string& json) {
    if (!text.empty()) last_byte_ = text.back();
    arguments_.append(text, json);
  }

  Answer read_value(ReplyInput& input, std::string& json) {
    append(input.take_until(std::array<std::string_view, 2>{"<", "\n"}), json);
    Lookahead look(input);
    Sign sign = read_sign(look);
    const Answer is_sure = look.answer(true);
    if (is_sure == Answer::kNotYet) return is_sure;
    if (is_sure == Answer::kNo) sign = Sign::kText;
    if (sign == Sign::kLikelyEnd || sign == Sign::kLikelyText) {
      // Only the rest of the reply tells a slip from a quotation, so the value stops streaming here.
      if (!input.ended()) return Answer::kNotYet;
      if (const std::optional<size_t> close = find_proper_close(input, look.position())) {
        std::string_view text = input.take(*close);
        if (text.ends_with(tags_.framing)) text.remove_suffix(tags_.framing.size());
        append(text, json);
        return end_value(input, tags_.value_close.size(), json);
      }
    }
    if (sign == Sign::kEnd || sign == Sign::kLikelyEnd) return end_value(input, look.position(), json);
    append(input.take(1), json);
    return Answer::kYes;
  }

  Answer end_value(ReplyInput& input, size_t markup_bytes, std::string& json) {
    input.take(markup_bytes);
    arguments_.end_value(json);
    in_value_ = false;
    return Answer::kYes;
  }

  const ArgumentTags& tags_;
  const ParameterTypes& types_;
  int& searches_left_;
  TypedArguments arguments_;
  std::set<std::string> keys_;
  bool in_value_ = false;
  std::string own_close_;  // </path> for the key path
  bool has_own_tags_ = false;
  char last_byte_ = 0;
};

}  // namespace

std::unique_ptr<CallReader> make_lenient_tags_reader(const ArgumentTags& tags, const ParameterTypes& types,
                                                     int& searches_left) {
  return std::make_unique<LenientTagsReader>(tags, types, searches_left);
}

}  // namespace lockstep
