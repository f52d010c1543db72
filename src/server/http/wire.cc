#include <fmt/core.h>

#include <iterator>
#include <ostream>

// After <ostream>, which Boost 1.74 uses without including.
#include <boost/beast/http/status.hpp>

#include "server/http/message.h"

namespace lockstep::wire {
namespace {

std::string reason_phrase(int status) {
  namespace http = boost::beast::http;
  if (status == 413) return "Content Too Large";  // Beast has its name from before RFC 9110.
  return std::string(http::obsolete_reason(static_cast<http::status>(status)));
}

std::string head(int status, const HttpHeaders& headers, bool keep_open) {
  std::string out = fmt::format("HTTP/1.1 {} {}\r\nConnection: {}\r\nX-Content-Type-Options: nosniff\r\n", status,
                                reason_phrase(status), keep_open ? "keep-alive" : "close");
  for (const auto& [name, value] : headers) {
    out.append(name).append(": ");
    // A value may repeat something the client sent, and must stay one line.
    for (const char byte : value) out += static_cast<unsigned char>(byte) < ' ' ? ' ' : byte;
    out += "\r\n";
  }
  return out;
}

}  // namespace

std::string response_head(const HttpReply& response, bool keep_open) {
  const std::string start = head(response.status, response.headers, keep_open);
  if (response.status == 204) return start + "\r\n";
  return fmt::format("{}Content-Type: {}\r\nContent-Length: {}\r\n\r\n", start, response.content_type,
                     response.body.size());
}

std::string stream_head(const HttpHeaders& headers, bool chunked, bool keep_open) {
  // X-Accel-Buffering keeps nginx from holding events back.
  return fmt::format(
      "{}Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n{}\r\n",
      head(200, headers, keep_open), chunked ? "Transfer-Encoding: chunked\r\n" : "");
}

void append_chunk(std::string& out, std::string_view text) {
  fmt::format_to(std::back_inserter(out), "{:x}\r\n", text.size());
  out.append(text).append("\r\n");
}

}  // namespace lockstep::wire
