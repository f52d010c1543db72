// A hash of bulk data that a GPU and any number of threads compute alike: the sum of one term for each 16 bytes.
// It guards against accidents, not against forgery.
#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace lockstep {

inline constexpr int kHashUnitBytes = 16;

// The term of the unit at `index`, whose little-endian halves are `low` and `high`. Keys that depend on the index make
// the order of the units count, and both halves of the wide product depend on every bit.
LOCKSTEP_HOST_DEVICE inline uint64_t hash_term(uint64_t low, uint64_t high, uint64_t index) {
  const __uint128_t product = static_cast<__uint128_t>(low ^ (index * 0x9E3779B97F4A7C15 + 0x243F6A8885A308D3)) *
                              (high ^ (index * 0xB7E151628AED2A6B + 0xA4093822299F31D1));
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

}  // namespace lockstep
