#include "text/tokenizer.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "base/context_overflow.h"
#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "formats/gguf.h"
#include "text/bpe/added_token_finder.h"
#include "text/bpe/bpe_model.h"
#include "text/bpe/readers.h"
#include "text/bpe/tokenizer_spec.h"
#include "text/bpe/word_splitter.h"
#include "text/marked_text.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 30U;
constexpr size_t kMaxAddedBytes = size_t{4} << 20U;

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// Makers leave tokens such as </think> non-special so that decoding keeps them. Other added tokens, such as runs of
// spaces and HTML tags, are ordinary vocabulary.
bool is_marker(const AddedToken& token) {
  if (token.special) return true;
  const std::string_view text = token.text;
  if (text.starts_with('[') && text.ends_with(']')) return true;
  if (!text.starts_with('<') || !text.ends_with('>')) return false;
  constexpr std::string_view kSigns[] = {"|", "\uFF5C", "_", "think", "tool"};
  return std::any_of(std::begin(kSigns), std::end(kSigns), [&](auto sign) { return contains(text, sign); });
}

TokenizerSpec& prepare(TokenizerSpec& spec) {
  if (spec.pieces.size() == 0) fail("the vocabulary is empty");
  size_t added_bytes = 0;
  for (AddedToken& token : spec.added) {
    token.marker = is_marker(token);
    added_bytes += token.text.size();
  }
  if (added_bytes > kMaxAddedBytes) fail("the added tokens hold more than {} bytes", kMaxAddedBytes);
  return spec;
}

std::string piece_bytes(std::string_view piece, const TokenizerSpec& spec) {
  if (spec.byte_level) return spelt_bytes(piece);
  uint8_t byte = 0;
  const bool spells_byte = spec.byte_fallback && piece.size() == 6 && piece.starts_with("<0x") &&
                           std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5] && piece[5] == '>';
  return spells_byte ? std::string(1, static_cast<char>(byte)) : replace_all(piece, kSpaceMark, " ");
}

constexpr size_t kLeastSampleBytes = size_t{64} << 10U;
constexpr size_t kUsualBytesPerToken = 4;
// The most by which cutting a prompt may raise its count, since only the tokens near a cut change.
constexpr size_t kTokensChangedByCut = 1024;

}  // namespace

struct Tokenizer::Impl {
  explicit Impl(TokenizerSpec spec);

  void index_added(const TokenizerSpec& spec);
  void complete_end_of_turn();
  void encode(const MarkedText& text, bool parse_special, std::vector<TokenId>& tokens) const;
  void check_length(const MarkedText& text, bool parse_special, int context) const;

  uint64_t hash;  // first, since later members take parts of the spec
  BpeModel model;
  WordSplitter splitter;
  AddedTokenFinder in_raw_text;
  AddedTokenFinder in_normalized_text;
  std::map<std::string, TokenId, std::less<>> added;
  StringTable bytes;
  std::vector<bool> special;
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
  bool strip_leading_space;
  bool swallows_spaces_before = false;  // Some added token does.
  TokenizerInfo info;
};

Tokenizer::Impl::Impl(TokenizerSpec spec)
    : hash(spec_hash(spec)),
      model(prepare(spec)),
      splitter(spec),
      prefix(spec.prefix),
      suffix(spec.suffix),
      strip_leading_space(spec.strip_leading_space),
      info(std::move(spec.info)) {
  for (size_t id = 0; id < model.pieces().size(); ++id) bytes.push_back(piece_bytes(model.pieces()[id], spec));
  index_added(spec);
  complete_end_of_turn();
  for (const std::vector<TokenId>* side : {&prefix, &suffix}) {
    for (const TokenId id : *side) {
      if (static_cast<size_t>(id) >= bytes.size()) fail("the tokenizer adds token {}, which it does not have", id);
    }
  }
}

void Tokenizer::Impl::index_added(const TokenizerSpec& spec) {
  for (const AddedToken& token : spec.added) {
    const bool marks_spaces = !spec.byte_level && !token.marker;
    bytes.set(token.id, marks_spaces ? replace_all(token.text, kSpaceMark, " ") : token.text);
    special.resize(bytes.size());
    special[token.id] = token.special;
    added[token.text] = token.id;
    swallows_spaces_before |= token.strip_left;
    in_raw_text.add(token);
    if (!token.normalized || !is_valid_utf8(token.text)) continue;
    AddedToken normalized = token;
    normalized.text = splitter.normalize(token.text);
    in_normalized_text.add(std::move(normalized));
  }
}

// Configs and GGUF files often list only some of the tokens that end a chat turn.
void Tokenizer::Impl::complete_end_of_turn() {
  std::vector<std::string_view> names = {"<|im_end|>",      "<|endoftext|>", "<|end_of_text|>",  "<|eot_id|>",
                                         "<|eom_id|>",      "<end_of_turn>", "<|tool_response>", "<turn|>",
                                         "<|observation|>", "<|return|>",    "<|call|>",         "<eos>"};
  if (added.contains("<|observation|>")) names.emplace_back("<|user|>");
  if (!added.contains("<|return|>")) names.emplace_back("<|end|>");
  std::vector<TokenId>& ids = info.end_of_turn;
  if (info.eos) ids.push_back(*info.eos);
  for (const std::string_view name : names) {
    if (const auto found = added.find(name); found != added.end()) ids.push_back(found->second);
  }
  std::erase_if(ids, [this](TokenId id) { return static_cast<size_t>(id) >= bytes.size(); });
  // In Harmony it ends only one message of a reply, whatever a file says.
  const auto end = added.find("<|end|>");
  if (end != added.end() && added.contains("<|return|>")) std::erase(ids, end->second);
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

void Tokenizer::Impl::encode(const MarkedText& text, bool parse_special, std::vector<TokenId>& tokens) const {
  if (text.size() > kMaxTextBytes) fail<UsageError>("cannot tokenize a text of more than {} bytes", kMaxTextBytes);
  if (!is_valid_utf8(text.str())) return encode(text.transform(repair_utf8), parse_special, tokens);
  const auto is_quoted = [&text](const AddedToken& token, size_t begin) {
    return token.marker && text.touches_user_text(begin, begin + token.text.size());
  };
  // Normalising loses track of users' ranges, so once a user quotes such a marker they are all found before it.
  const bool markers_first =
      !in_normalized_text.empty() && in_raw_text.find_next(text.str(), 0, [&](const auto& token, size_t at) {
        return token.normalized && is_quoted(token, at);
      });
  const auto is_early = [&](const AddedToken& token) { return !token.normalized || (markers_first && token.marker); };
  const auto is_parsed = [&](const AddedToken& token) { return parse_special || !token.special; };

  const auto around_matches = [&tokens](std::string_view whole, const AddedTokenFinder& finder,
                                        const AddedTokenFinder::Filter& accept, const auto& encode_part) {
    size_t position = 0;
    while (const auto match = finder.find_next(whole, position, accept)) {
      encode_part(whole.substr(position, match->begin - position), position == 0);
      tokens.push_back(match->token);
      position = match->end;
    }
    encode_part(whole.substr(position), position == 0);
  };
  BpeModel::Scratch scratch;
  const WordSplitter::WordSink encode_word = [&](std::string_view word) { model.encode(word, scratch, tokens); };
  around_matches(
      text.str(), in_raw_text,
      [&](const AddedToken& token, size_t at) { return is_early(token) && is_parsed(token) && !is_quoted(token, at); },
      [&](std::string_view raw, bool starts_text) {
        around_matches(
            splitter.normalize(raw), in_normalized_text,
            [&](const AddedToken& token, size_t /*at*/) { return !is_early(token) && is_parsed(token); },
            [&](std::string_view part, bool first) { splitter.split(part, starts_text && first, encode_word); });
      });
}

void Tokenizer::Impl::check_length(const MarkedText& text, bool parse_special, int context) const {
  refuse_far_too_long(text.size(), context, [&](size_t end) {
    // A token after the cut may swallow any amount of whitespace before it.
    if (swallows_spaces_before) end = skip_back(text.str(), end, is_whitespace);
    std::vector<TokenId> tokens;
    encode(text.slice(0, end), parse_special, tokens);
    return tokens.size();
  });
}

Tokenizer::Tokenizer(TokenizerSpec spec) : impl_(std::make_shared<const Impl>(std::move(spec))) {}

Tokenizer Tokenizer::load(const std::filesystem::path& model) {
  const auto naming_model = [&model](const auto& make_spec) {
    try {
      return Tokenizer(make_spec());
    } catch (const Error& error) {
      fail("{}: {}", model.string(), error.what());
    }
  };
  if (std::filesystem::is_directory(model) || model.extension() == ".json" || model.extension() == ".model") {
    TokenizerSpec spec = read_tokenizer_files(model);
    return naming_model([&] { return std::move(spec); });
  }
  if (model.extension() == ".safetensors" && std::filesystem::exists(model)) {
    return load(std::filesystem::absolute(model).parent_path());
  }
  const GgufMetadata metadata = read_gguf_metadata(model);
  return naming_model([&] { return read_gguf_vocabulary(metadata); });
}

Tokenizer Tokenizer::of_bytes(int size) {
  TokenizerSpec spec{.byte_level = true};
  for (int byte = 0; byte < 256; ++byte) spec.pieces.push_back(spell_bytes(std::string(1, static_cast<char>(byte))));
  for (const char* control : {"<|im_start|>", "<|im_end|>"}) {
    if (std::ssize(spec.pieces) >= size) break;
    spec.added.push_back({.text = control, .id = static_cast<TokenId>(spec.pieces.size()), .special = true});
    spec.pieces.push_back(control);
  }
  if (spec.added.size() == 2) spec.info.eos = spec.added.back().id;
  while (std::ssize(spec.pieces) < size) spec.pieces.push_back(spell_bytes(fmt::format(" t{}", spec.pieces.size())));
  return Tokenizer(std::move(spec));
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  const MarkedText marked{std::string(text)};
  if (options.context) impl_->check_length(marked, options.parse_special, *options.context);
  std::vector<TokenId> tokens;
  if (options.add_special) tokens = impl_->prefix;
  impl_->encode(marked, options.parse_special, tokens);
  if (options.add_special) tokens.insert(tokens.end(), impl_->suffix.begin(), impl_->suffix.end());
  return tokens;
}

std::vector<TokenId> Tokenizer::encode(const MarkedText& text, std::optional<int> context) const {
  if (context) impl_->check_length(text, true, *context);
  std::vector<TokenId> tokens;
  impl_->encode(text, true, tokens);
  return tokens;
}

std::string Tokenizer::decode(std::span<const TokenId> tokens, bool skip_special) const {
  std::string bytes;
  for (const TokenId token : tokens) {
    if (!skip_special || !is_special(token)) bytes += token_bytes(token);
  }
  return repair_utf8(std::string_view(bytes).substr(impl_->strip_leading_space && bytes.starts_with(' ') ? 1 : 0));
}

bool Tokenizer::drops_leading_space() const { return impl_->strip_leading_space; }

std::string_view Tokenizer::token_bytes(TokenId token) const {
  return token >= 0 && token < size() ? impl_->bytes[token] : std::string_view();
}

bool Tokenizer::is_special(TokenId token) const {
  return static_cast<size_t>(token) < impl_->special.size() && impl_->special[token];
}

bool Tokenizer::ends_turn(TokenId token) const {
  return std::binary_search(impl_->info.end_of_turn.begin(), impl_->info.end_of_turn.end(), token);
}

std::optional<TokenId> Tokenizer::find_added(std::string_view text) const {
  const auto found = impl_->added.find(text);
  return found == impl_->added.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string> Tokenizer::spellings() const {
  std::vector<std::string> all(size());
  const StringTable& pieces = impl_->model.pieces();
  for (size_t id = 0; id < pieces.size(); ++id) all[id] = pieces[id];
  for (const auto& [text, id] : impl_->added) all[id] = text;
  return all;
}

int Tokenizer::size() const { return static_cast<int>(impl_->bytes.size()); }

const TokenizerInfo& Tokenizer::info() const { return impl_->info; }

uint64_t Tokenizer::hash() const { return impl_->hash; }

void refuse_far_too_long(size_t bytes, int context, const std::function<size_t(size_t bytes)>& count_sample) {
  for (size_t size = std::max(kLeastSampleBytes, kUsualBytesPerToken * context); size <= bytes / 2; size *= 2) {
    const size_t count = count_sample(size);
    if (count <= kTokensChangedByCut + context) continue;
    throw ContextOverflow(static_cast<int>(count - kTokensChangedByCut), context, ContextOverflow::Count::kAtLeast);
  }
}

}  // namespace lockstep
