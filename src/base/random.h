#pragma once

#include <cstdint>

namespace lockstep {

// Differs on every call and in every process. Not for secrets.
uint64_t random_bits();

// For a request that names no seed. It has 53 bits, which JavaScript can read and send back unchanged.
inline uint64_t random_seed() { return random_bits() >> 11; }

}  // namespace lockstep
