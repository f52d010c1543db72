#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// Line breaks are skipped. Gives nothing if `text` is not Base64.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace lockstep
