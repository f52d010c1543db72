#pragma once

// The chunked (WY) form of the delta rule on the host, all in FP32. It is the algebra of the CUDA kernels, which
// kernels/delta_chunk.cuh sets out, without their FP16 operands and for any size of chunk. No model calls it.

#include "check/delta/delta_oracle.h"

namespace lockstep::check {

// `chunk_tokens` is a power of two.
oracle::HeadScan scan_in_chunks(const oracle::HeadTokens& tokens, const Table& state, int chunk_tokens);

}  // namespace lockstep::check
