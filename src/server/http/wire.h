#pragma once

#include <string>
#include <string_view>

#include "server/http/message.h"

// HTTP/1.1 responses as bytes.
namespace lockstep::wire {

inline constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
inline constexpr std::string_view kLastChunk = "0\r\n\r\n";

std::string response_head(const HttpReply& response, bool keep_open);
std::string stream_head(const HttpHeaders& headers, bool chunked, bool keep_open);
void append_chunk(std::string& out, std::string_view text);

}  // namespace lockstep::wire
