// What every back end demands of LoRA adapters. Each function fails with an Error that names the cause.
#pragma once

#include <cstdint>
#include <span>

#include "backend/resources.h"
#include "backend/step.h"

namespace lockstep {

void validate(const AdapterShape& shape);
void validate_refill(const AdapterShape& shape, int slot, std::span<const LowRankUpdate> updates);

// Of all parts.
int total_rows(const AdapterShape& shape);
// Of `a` and `b` in one slot, at the largest rank.
int64_t slot_values(const AdapterShape& shape);

// The largest slot that a sequence names.
int highest_adapter(const Step& step);
// The adapters that a GEMM of `in` and a matrix of `rows` rows must apply, or null if there are none.
const Adapters* adapters_to_apply(const Step& step, const Matrix& matrix, const Rows& in, int64_t rows);
void require_adapter_slot(const AdapterShape& shape, int slot);

}  // namespace lockstep
