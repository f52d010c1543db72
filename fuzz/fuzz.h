#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string_view>

namespace lockstep {

// Each target defines this. It may refuse the input with an Error; any other exception is a finding.
void fuzz(std::string_view input);

inline void require_property(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

inline std::span<const uint8_t> input_bytes(std::string_view input) {
  return {reinterpret_cast<const uint8_t*>(input.data()), input.size()};
}

}  // namespace lockstep
