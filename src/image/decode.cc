#include "image/decode.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "image/codecs.h"

// See CMakeLists.txt.
extern "C" {
[[gnu::visibility("hidden")]] FILE* lockstep_image_stderr = stderr;
}

namespace lockstep {
namespace {

using Decoder = StoredImage (*)(std::string_view, const SizeCheck&);

// Clients often give the wrong media type, so the bytes decide.
Decoder decoder_of(std::string_view bytes) {
  if (bytes.starts_with("\x89PNG")) return decode_png;
  if (bytes.starts_with("\xFF\xD8\xFF")) return decode_jpeg;
  return bytes.starts_with("RIFF") && bytes.size() >= 12 && bytes.substr(8, 4) == "WEBP" ? decode_webp : nullptr;
}

// From 1 to 8, where 1 is upright. libexif would do this, but its licence does not suit static linking.
int exif_orientation(std::string_view exif) {
  constexpr uint32_t kOrientationTag = 0x0112;
  constexpr size_t kEntryBytes = 12;
  if (exif.starts_with("Exif")) exif.remove_prefix(std::min<size_t>(6, exif.size()));
  const bool is_big_endian = exif.starts_with("MM");
  const auto number = [&](size_t at, size_t size) {
    uint32_t value = 0;
    for (size_t byte = 0; byte < size && at + size <= exif.size(); ++byte) {
      value = value << 8 | static_cast<uint8_t>(exif[at + (is_big_endian ? byte : size - 1 - byte)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t index = 0; index < number(directory, 2); ++index) {
    const size_t entry = directory + 2 + index * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const uint32_t orientation = number(entry + 8, 2);
    return orientation >= 1 && orientation <= 8 ? static_cast<int>(orientation) : 1;
  }
  return 1;
}

Image upright_and_opaque(StoredImage stored) {
  const int orientation = exif_orientation(stored.exif);
  if (orientation == 1 && stored.channels == 3) return {stored.width, stored.height, std::move(stored.pixels)};
  const bool transposes = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;

  Image image{transposes ? stored.height : stored.width, transposes ? stored.width : stored.height};
  image.rgb.resize(size_t{3} * image.width * image.height);
  uint8_t* to = image.rgb.data();
  for (int y = 0; y < image.height; ++y) {
    for (int x = 0; x < image.width; ++x) {
      auto [column, row] = transposes ? std::pair(y, x) : std::pair(x, y);
      if (from_right) column = stored.width - 1 - column;
      if (from_bottom) row = stored.height - 1 - row;
      const uint8_t* from = &stored.pixels[(static_cast<size_t>(row) * stored.width + column) * stored.channels];
      const int alpha = stored.channels == 4 ? from[3] : 255;
      for (int channel = 0; channel < 3; ++channel) {
        *to++ = static_cast<uint8_t>((from[channel] * alpha + 255 * (255 - alpha) + 127) / 255);
      }
    }
  }
  return image;
}

}  // namespace

bool is_image_file(std::string_view bytes) { return decoder_of(bytes) != nullptr; }

Image decode_image(std::string_view bytes, std::atomic<int64_t>& request_pixels) {
  if (std::ssize(bytes) > kMaxImageBytes) fail("is larger than {}", format_bytes(kMaxImageBytes));
  const Decoder decode = decoder_of(bytes);
  if (decode == nullptr) fail("is not a PNG, JPEG or WebP file");
  return upright_and_opaque(decode(bytes, [&](int64_t width, int64_t height) {
    constexpr int64_t kMillion = 1'000'000;
    if (width * height > kMaxImagePixels) {
      fail("has {} x {} pixels, and the limit is {} million", width, height, kMaxImagePixels / kMillion);
    }
    if ((request_pixels += width * height) > kMaxRequestPixels) {
      fail("takes the request's images beyond {} million pixels", kMaxRequestPixels / kMillion);
    }
  }));
}

}  // namespace lockstep
