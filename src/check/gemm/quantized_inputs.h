#pragma once

// What the activation option does to a product's inputs. Unlike the other oracles it computes in FP32, because that
// decides which way a value near a tie is rounded.

#include "check/harness/table.h"
#include "formats/dtype.h"

namespace lockstep::check::oracle {

// The values that stand for `in` beside weights of an FP8 or NVFP4 type.
Table quantize_inputs(Table in, DType weights);

}  // namespace lockstep::check::oracle
