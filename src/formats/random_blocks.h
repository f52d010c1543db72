#pragma once

#include <cstdint>
#include <span>

#include "formats/dtype.h"

namespace lockstep {

// Fills whole blocks of `type` with valid random data at about the speed of memory, with no quantiser involved.
// The values have a mean near zero and a standard deviation near `deviation`, except for the types that need a scale
// from outside: there the returned factor, to be used as the tensor's scale, brings them to it. Otherwise it is 1.
// For kNvfp4Planes this fills the codes, and the factor assumes block scales of 1.
float fill_random_blocks(DType type, float deviation, uint64_t seed, std::span<uint8_t> out);

}  // namespace lockstep
