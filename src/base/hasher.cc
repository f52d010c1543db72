#include "base/hasher.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace lockstep {

void Hasher::add_bytes(const void* data, size_t size) { state_ = XXH3_64bits_withSeed(data, size, state_); }

}  // namespace lockstep
