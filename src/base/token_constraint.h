#pragma once

#include <cstdint>
#include <span>

#include "base/integers.h"

namespace lockstep {

// Restricts one reply to a grammar. Its state depends only on the tokens accepted so far.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Sets bit t % 32 of word t / 32 for each token t that may come next and clears all others, padding included.
  // Returns false, leaving `mask` unspecified, while any token may come next.
  virtual bool fill_mask(std::span<uint32_t> mask) = 0;

  // Advances by one token. Returns false and changes nothing if the token is not allowed.
  virtual bool accept(TokenId token) = 0;

  // Takes back the last `count` accepted tokens.
  virtual void roll_back(int count) = 0;

  // True once an end-of-turn token has been accepted. Complete text allows only such tokens.
  virtual bool finished() const = 0;
};

}  // namespace lockstep
