#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// A picture as its file has it.
struct StoredImage {
  int width = 0;
  int height = 0;
  int channels = 3;  // 4 with alpha
  std::vector<uint8_t> pixels;
  std::string exif;  // a TIFF header and its directories, perhaps after a label
};

// Told the size as soon as it is known, and throws to refuse it.
using SizeCheck = std::function<void(int64_t width, int64_t height)>;

StoredImage decode_png(std::string_view bytes, const SizeCheck& check_size);
StoredImage decode_jpeg(std::string_view bytes, const SizeCheck& check_size);
StoredImage decode_webp(std::string_view bytes, const SizeCheck& check_size);

}  // namespace lockstep
