#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

// A decoded picture, upright and opaque.
struct Image {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;  // [height, width, 3]
};

// A picture as a request gives it.
struct ImageSource {
  std::string name;   // for errors
  std::string bytes;  // of its file
  std::string url;    // where the file is to be had, if the request does not hold it
};

}  // namespace lockstep
