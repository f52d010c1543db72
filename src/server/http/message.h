#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  std::string method;
  std::string path;     // without the query
  HttpHeaders headers;  // names in lower case
  std::string body;
  std::string query;  // after the question mark

  // Empty when the header is absent.
  std::string_view header(std::string_view name) const {
    for (const auto& [key, value] : headers) {
      if (key == name) return value;
    }
    return {};
  }
};

struct HttpReply {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  HttpHeaders headers;
};

// HTTP/1.1 responses as bytes.
namespace wire {
inline constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
inline constexpr std::string_view kLastChunk = "0\r\n\r\n";

std::string response_head(const HttpReply& response, bool keep_open);
std::string stream_head(const HttpHeaders& headers, bool chunked, bool keep_open);
void append_chunk(std::string& out, std::string_view text);

}  // namespace wire
}  // namespace lockstep
