#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// Returns valid UTF-8 without a byte-order mark. UTF-16 and UTF-32 are recognised by their mark alone. Any other
// encoding is an Error that names `source`: guessing would change the text.
std::string decode_text(std::string bytes, std::string_view source);

// Turns CRLF and CR into LF.
void normalise_line_ends(std::string& text);

std::string encode_base64(std::string_view bytes);
// Line breaks are skipped, and padding is optional. Gives nothing if `text` is not Base64.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace lockstep
