#pragma once

#include <cstdint>

#include "base/image.h"

namespace lockstep {

struct ImageSize {
  int height = 0;
  int width = 0;

  bool operator==(const ImageSize&) const = default;
};

enum class Resampling : uint8_t { kLanczos, kBilinear, kBicubic };

// With antialiasing, and to the same bytes as torchvision, which transformers' image processors use.
Image resize(const Image& image, ImageSize size, Resampling resampling);
Image crop(const Image& image, int top, int left, ImageSize size);

}  // namespace lockstep
