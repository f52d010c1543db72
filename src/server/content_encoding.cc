#include "server/content_encoding.h"

#define ZLIB_CONST
#include <zlib.h>

#include <array>
#include <memory>
#include <new>

#include "base/strings.h"
#include "protocols/api_error.h"

namespace lockstep {

BodyEncoding body_encoding(const HttpRequest& head) {
  BodyEncoding encoding = BodyEncoding::kPlain;
  for (const auto& [name, value] : head.headers) {
    const bool transfer = name == "transfer-encoding";
    if (!transfer && name != "content-encoding") continue;
    for (const std::string_view item : split(value, ',')) {
      const std::string coding = to_lower(trim(item));
      if (coding.empty() || coding == "identity" || (transfer && coding == "chunked")) continue;
      const bool known = coding == "gzip" || coding == "x-gzip" || coding == "deflate";
      if (transfer || !known || encoding != BodyEncoding::kPlain) return BodyEncoding::kUnsupported;
      encoding = BodyEncoding::kCompressed;
    }
  }
  return encoding;
}

std::string inflate_body(std::string_view compressed, size_t limit) {
  constexpr int kGzipOrZlibHeader = 32;
  z_stream stream{.next_in = reinterpret_cast<const Bytef*>(compressed.data()),
                  .avail_in = static_cast<uInt>(compressed.size())};
  if (inflateInit2(&stream, MAX_WBITS + kGzipOrZlibHeader) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_streamp)> owner(&stream, inflateEnd);
  std::string body;
  for (std::array<char, size_t{64} << 10> block{};;) {
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = block.size();
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END) {
      throw ApiError(400, fmt::format("the request body is not what its Content-Encoding says: {}",
                                      stream.msg == nullptr ? "it ends too early" : stream.msg));
    }
    const size_t size = block.size() - stream.avail_out;
    if (body.size() + size > limit) {
      throw ApiError(413, fmt::format("once inflated, the request body is larger than the limit of {} bytes", limit));
    }
    body.append(block.data(), size);
    if (status == Z_STREAM_END && stream.avail_in == 0) return body;
    if (status == Z_STREAM_END) inflateReset(&stream);  // A gzip file may have several members.
  }
}

}  // namespace lockstep
