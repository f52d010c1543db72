// The lookup of hashed n-grams, which every back end does on the host.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/resources.h"
#include "backend/step.h"

namespace lockstep {

// A slot keeps so many of its sequence's last tokens, and inputs of the convolution. Position p lies at p modulo it.
inline int ngram_ring_rows(const NgramShape& shape) { return (kConvTaps - 1) * shape.order() + kMaxTentative; }

// For each row of the step, its token and the order - 1 before it, the latest first. Also brings the rings up to date.
std::vector<TokenId> step_ngrams(const NgramShape& shape, const Step& step, std::span<const TokenId> tokens,
                                 const std::function<std::span<TokenId>(int slot)>& ring_of);

// Fails unless the table has every row that the hash can name, and rows of `width` hold one for each head.
void validate_lookup(const NgramShape& shape, const HostTable* table, int width);

// Fills `out` with the rows that one n-gram names, head after head. Any thread may call it.
void look_up_ngram(const NgramShape& shape, const HostTable& table, std::span<const TokenId> ngram,
                   std::span<float> out);

}  // namespace lockstep
