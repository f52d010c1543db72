#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

// A decoded picture, upright and opaque.
struct Image {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;  // [height, width, 3]
};

}  // namespace lockstep
