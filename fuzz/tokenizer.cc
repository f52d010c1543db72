// The input is a tokenizer.json or a GGUF vocabulary, and also the text to tokenize.

#include "text/tokenizer.h"

#include "base/utf8.h"
#include "formats/gguf.h"
#include "fuzz.h"
#include "text/bpe/readers.h"
#include "text/marked_text.h"

namespace lockstep {

void fuzz(std::string_view input) {
  const Tokenizer tokenizer(input.starts_with("GGUF")
                                ? read_gguf_vocabulary(parse_gguf(input_bytes(input), "input", nullptr))
                                : read_tokenizer_json(input));
  const std::vector<TokenId> tokens = tokenizer.encode(input);
  Utf8Stream stream;
  std::string streamed;
  for (const TokenId token : tokens) {
    require_property(token >= 0 && token < tokenizer.size(), "a token is in the vocabulary");
    streamed += stream.push(tokenizer.token_bytes(token));
  }
  streamed += stream.finish();
  const std::string decoded = tokenizer.decode(tokens);
  require_property(is_valid_utf8(decoded), "decoded text is UTF-8");
  require_property(streamed == decoded || streamed == " " + decoded, "streamed text equals decoded text");
  require_property(tokenizer.encode(MarkedText(std::string(input))) == tokenizer.encode(input, {.add_special = false}),
                   "text that is no user's is tokenized as raw text");
  tokenizer.encode(MarkedText(std::string(input), true));
}

}  // namespace lockstep
