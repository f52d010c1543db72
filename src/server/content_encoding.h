#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "server/http/message.h"

namespace lockstep {

enum class BodyEncoding : uint8_t { kPlain, kCompressed, kUnsupported };

inline constexpr std::string_view kAcceptedEncodings = "gzip, deflate";

BodyEncoding body_encoding(const HttpRequest& head);

// Reads a gzip or deflate body. Throws an ApiError if it is damaged, or as soon as it grows beyond `limit`.
std::string inflate_body(std::string_view compressed, size_t limit);

}  // namespace lockstep
