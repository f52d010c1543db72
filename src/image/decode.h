#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "base/image.h"

namespace lockstep {

inline constexpr int64_t kMaxImageBytes = int64_t{24} << 20;
inline constexpr int64_t kMaxImagePixels = 64'000'000;
inline constexpr int64_t kMaxRequestPixels = 400'000'000;

// Whether the bytes start as a PNG, JPEG or WebP file does.
bool is_image_file(std::string_view bytes);

// The first frame, turned as its EXIF data says and laid over white. Colour profiles and gamma are ignored, as they
// are in training. Its pixels are added to `request_pixels`, and checked against the limits before any is decoded.
// An Error continues a sentence that starts with the image's name.
Image decode_image(std::string_view bytes, std::atomic<int64_t>& request_pixels);

}  // namespace lockstep
