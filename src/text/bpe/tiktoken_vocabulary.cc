#include "base/error.h"
#include "base/strings.h"
#include "base/text_encoding.h"
#include "text/bpe/known_patterns.h"
#include "text/bpe/readers.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

TokenizerSpec read_tiktoken_vocabulary(std::string_view text) {
  TokenizerSpec spec;
  spec.byte_level = true;
  apply_named_pre_tokenizer("kimi-k2", spec);
  size_t line_number = 0;
  for (std::string_view line : split(text, '\n')) {
    ++line_number;
    line = trim(line);
    if (line.empty()) continue;
    const size_t space = line.find(' ');
    const auto bytes = decode_base64(line.substr(0, space));
    const int rank = space == std::string_view::npos ? -1 : whole_number(line.substr(space + 1)).value_or(-1);
    if (!bytes || rank < 0 || rank >= kMaxVocabulary) fail("line {} is not a Base64 token and its rank", line_number);
    spec.pieces.set(static_cast<size_t>(rank), spell_bytes(*bytes));
  }
  for (size_t rank = 0; rank < spec.pieces.size(); ++rank) spec.scores.push_back(-static_cast<float>(rank));
  return spec;
}

}  // namespace lockstep
