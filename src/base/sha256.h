#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// In hexadecimal. For names of what users send, who could make Hasher's values collide.
std::string sha256_hex(std::string_view bytes);

}  // namespace lockstep
