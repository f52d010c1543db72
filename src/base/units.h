#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

// "512 B", "1.50 KiB", "257 MiB".
std::string format_bytes(uint64_t bytes);

// Reads "4096", "12GB" (powers of 1000), "1.5GiB" or "12G" (powers of 1024). Anything else is a UsageError.
uint64_t parse_bytes(std::string_view text);

// "42 s", "3 min 5 s", "2 h 10 min".
std::string format_duration(double seconds);

}  // namespace lockstep
