#pragma once

// Branches and hyper-connections, in scalar FP64.

#include <span>

#include "check/harness/oracle.h"

namespace lockstep::check::oracle {

Table scale(Table rows, double factor);
Table soft_cap(Table rows, double cap);

// `base` stands for the vector that `weights` names.
Table mixing(const Table& logits, const Table& streams, const MixingWeights& weights, std::span<const float> base);
Table gather_streams(const Table& streams, const Table* mixing);
Table scatter_streams(const Table& branch, const Table* mixing, const Table& streams);

}  // namespace lockstep::check::oracle
