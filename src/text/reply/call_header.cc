#include "text/reply/call_header.h"

#include <optional>
#include <string_view>

#include "base/json.h"
#include "base/strings.h"
#include "text/reply/call_markers.h"
#include "text/reply/json_repair.h"
#include "text/reply/lookahead.h"

namespace lockstep {
namespace {

using Body = CallHeader::Body;

// These keep a run of brackets cheap, since a header is looked for at each of them.
constexpr int kMaxWrappers = 4;
constexpr int kMaxEnvelopeSteps = 12;

// The keys of an envelope.
constexpr std::string_view kNameKeys = "name function tool tool_name function_name";
constexpr std::string_view kArgumentKeys = "arguments parameters";
constexpr std::string_view kRareArgumentKeys = "args params input";
constexpr std::string_view kWrapperKeys = "function function_call tool_call tool_calls";
constexpr std::string_view kIdleKeys = "type id call_id index thought reasoning";

constexpr std::string_view kFenceLanguages = "json xml tool tool_call tool_calls tool_code function";

class HeaderReader {
 public:
  HeaderReader(Lookahead& look, ToolSyntax syntax, ToolCatalog& tools, CallHeader& header)
      : look_(look), syntax_(syntax), tools_(tools), header_(header) {}

  bool read() {
    for (int count = 0; count < kMaxWrappers && skip_wrapper(); ++count) look_.skip_spaces();
    const bool is_wrapped = look_.position() > 0;
    if (look_.skip("{")) return read_envelope();
    if (look_.at_any({"<function=", "<function ", "<invoke "})) return read_function_tag();
    if (is_wrapped && look_.skip("<name>")) look_.skip_spaces();
    const bool is_prefixed = !(has_bare_names() && at_tool()) && look_.skip_any({"call:", "functions."});
    return (is_wrapped || is_prefixed) && read_bare_name(is_prefixed);
  }

 private:
  bool has_bare_names() const { return syntax_ == ToolSyntax::kGlm || syntax_ == ToolSyntax::kMistral; }

  bool at_tool() {
    const size_t begin = look_.position();
    const bool is_tool = header_.is_marked && !tools_.take_name(look_).empty();
    look_.move_to(begin);
    return is_tool;
  }

  bool skip_wrapper() {
    if (!look_.at_one_of("<[`")) return false;
    const bool is_own = look_.at_any(call_markers(syntax_).openers);
    header_.has_opener |= is_own;
    const bool is_marked = is_own || look_.at("<tool_call>");
    if (look_.skip_any(wrapper_openers())) {
      header_.is_marked |= is_marked;
      return true;
    }
    return skip_fence() || look_.skip("[");
  }

  bool skip_fence() {
    const size_t begin = look_.position();
    if (header_.is_fenced || !look_.skip(kCodeFence)) return false;
    const std::string language = to_lower(look_.take_while(is_name_byte));
    header_.is_fenced = language.empty() || header_.is_marked || is_listed(language, kFenceLanguages);
    if (!header_.is_fenced) look_.move_to(begin);
    return header_.is_fenced;
  }

  // A string in any quotes, or a bare word.
  std::optional<std::string> take_word() {
    for (const auto& [open, close] : {std::pair<std::string_view, std::string_view>{"\"", "\""},
                                      {"'", "'"},
                                      {kGemmaQuote, kGemmaQuote},
                                      {"\u201C", "\u201D"}}) {
      if (!look_.skip(open)) continue;
      const size_t begin = look_.position();
      while (!look_.at(close)) {
        look_.skip("\\");
        if (look_.at_end() || look_.at("\n")) return std::nullopt;
        look_.move_to(look_.position() + 1);
      }
      const std::string text(look_.since(begin));
      look_.skip(close);
      return text.find('\\') == std::string::npos ? text : unquote_json('"' + text + '"');
    }
    const std::string_view word = look_.take_while(is_name_byte);
    return word.empty() ? std::nullopt : std::optional(std::string(word));
  }

  bool adopt(std::string_view name, bool may_be_unknown) {
    header_.name = tools_.resolve(name, may_be_unknown);
    return !header_.name.empty();
  }

  // <function=NAME>, <function name="NAME">, or the latter with its arguments as an attribute
  bool read_function_tag() {
    look_.skip_any({"<function", "<invoke"});
    look_.skip_spaces();
    if (look_.skip("name")) look_.skip_spaces();
    if (!look_.skip("=")) return false;
    look_.skip_spaces();
    header_.name = tools_.take_name(look_);
    if (header_.name.empty() && !adopt(take_word().value_or(""), header_.is_marked)) return false;
    look_.take_while([](char byte) { return byte == ' '; });
    look_.skip_any({">", "/>", "arguments='", "arguments=\""});
    find_body();
    // Prose may quote the tag.
    const bool is_call =
        header_.is_marked || header_.body != Body::kNone || look_.at_end() || look_.at_any(wrapper_closers());
    header_.is_marked = true;
    return is_call;
  }

  // GLM's and Mistral's NAME, Gemma's call:NAME and Kimi's functions.NAME:0
  bool read_bare_name(bool is_prefixed) {
    header_.name = tools_.take_name(look_);
    if (header_.name.empty()) {
      look_.skip_one_of(":-");
      const size_t begin = look_.position();
      std::string_view word = look_.take_while([](char byte) { return is_name_byte(byte) || byte == ':'; });
      const size_t colon = word.rfind(':');
      if (colon != std::string_view::npos && whole_number(word.substr(colon + 1))) word = word.substr(0, colon);
      look_.move_to(begin + word.size());
      if (!adopt(word, header_.is_marked && (is_prefixed || has_bare_names()))) return false;
    }
    if (look_.skip(":")) look_.take_while([](char byte) { return byte >= '0' && byte <= '9'; });
    look_.skip_any({">", "</name>"});
    const bool ends_line = look_.at("\n");
    find_body();
    if (!header_.is_marked) return header_.body == Body::kMembers && starts_members();
    return is_prefixed || header_.body != Body::kNone || ends_line || look_.at_end() || look_.at("<");
  }

  // Whether a key follows, or the end of the object.
  bool starts_members() {
    const size_t begin = look_.position();
    look_.skip_spaces();
    const bool is_empty = look_.at_one_of("})");
    const bool has_key = !is_empty && take_key();
    look_.move_to(begin);
    return is_empty || has_key;
  }

  void find_body() {
    look_.skip_spaces();
    if (look_.skip(kMistralId)) look_.take_until("[{");
    if (look_.skip_any({kMistralArguments, "<|tool_call_argument_begin|>", "<arguments>", "<parameters>"}))
      look_.skip_spaces();
    if (header_.is_marked && skip_fence()) look_.skip_spaces();
    if (look_.at("<parameter") || (syntax_ == ToolSyntax::kTaggedXml && at_tag_of_parameter())) {
      header_.body = Body::kQwenTags;
    } else if (look_.at(kGlmTags.key_open)) {
      header_.body = Body::kGlmTags;
    } else if (look_.at_one_of("{([")) {
      header_.body = Body::kMembers;
      header_.bracket = look_.peek();
      look_.skip_one_of("{([");
      if (header_.bracket != '{') look_.skip_spaces();
      // In f({...}) and f{{...}}, the inner brace opens the arguments.
      if (look_.skip("{")) header_.bracket = '{';
    }
  }

  bool at_tag_of_parameter() {
    const size_t begin = look_.position();
    const bool is_tag =
        look_.skip("<") && tools_.parameters(header_.name).lists(look_.take_while(is_name_byte)) && look_.at(">");
    look_.move_to(begin);
    return is_tag;
  }

  // Moves on to the key's value.
  std::optional<std::string> take_key() {
    std::optional<std::string> key = take_word();
    look_.skip_spaces();
    if (!key || !look_.skip_one_of(":=")) return std::nullopt;
    look_.skip_spaces();
    return key;
  }

  bool read_envelope() {
    for (int step = 0; step < kMaxEnvelopeSteps; ++step) {
      look_.skip_spaces();
      if (look_.skip_one_of(",{")) continue;
      const bool is_named = !header_.name.empty();
      if (look_.at("}")) return is_named;
      const size_t member = look_.position();
      const std::optional<std::string> key = take_key();
      if (!key) {
        look_.move_to(member);
        return is_named && header_.is_marked;
      }
      if (holds_arguments(*key)) {
        header_.body = Body::kEnvelope;
        return header_.is_marked || look_.at_one_of("{\"'");
      }
      const bool is_idle = is_listed(*key, kIdleKeys);
      if (is_named && (!is_idle || tools_.parameters(header_.name).lists(*key))) {
        // The arguments stand beside the name, which without a tag is just as likely an answer.
        look_.move_to(member);
        header_.body = Body::kMembers;
        return header_.is_marked;
      }
      if (is_listed(*key, kWrapperKeys) && look_.skip_one_of("[{")) continue;
      if (!is_idle && !is_listed(*key, kNameKeys)) return false;
      const std::optional<std::string> value = take_word();
      if (!value || (!is_idle && !adopt(*value, header_.is_marked))) return false;
    }
    return false;
  }

  bool holds_arguments(std::string_view key) {
    if (is_listed(key, kArgumentKeys)) return true;
    if (header_.name.empty() || !look_.at("{")) return false;
    return is_listed(key, kRareArgumentKeys) || (header_.is_marked && !tools_.parameters(header_.name).lists(key));
  }

  Lookahead& look_;
  ToolSyntax syntax_;
  ToolCatalog& tools_;
  CallHeader& header_;
};

}  // namespace

ReplyInput::Answer read_call_header(const ReplyInput& input, size_t offset, ToolSyntax syntax, ToolCatalog& tools,
                                    CallHeader& header) {
  Lookahead look(input, offset);
  header = {};
  const bool is_call = HeaderReader(look, syntax, tools, header).read();
  header.size = look.position();
  return look.answer(is_call);
}

std::string name_in_envelope(std::string_view members) {
  for (const std::string_view key : split(kNameKeys, ' ')) {
    if (std::optional<std::string> name = string_member(members, key)) return *name;
  }
  return {};
}

}  // namespace lockstep
