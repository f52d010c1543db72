#pragma once

#include "model/description.h"
#include "model/rope.h"
#include "model/sublayers/attention.h"

namespace lockstep {

// GQA over the pools of tokens that an indexer chooses (QSA), with norms on its queries and keys. It keeps pages.
// Order of summation: the chosen keys in order of position, in splits that are counted along that list.
struct IndexedAttention {
  IndexedShape shape;
  RopeDescription rope;

  Branch build(Builder& builder) const;
};

LOCKSTEP_HASH_MEMBERS(IndexedShape, attention, indexer)
LOCKSTEP_HASH_MEMBERS(IndexedAttention, shape, rope)

}  // namespace lockstep
