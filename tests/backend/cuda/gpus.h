#pragma once

#include "backend/cuda/runtime/features.h"

namespace lockstep::cuda {

inline GpuFeatures hopper(int sms) { return {sms, 232448, generation_of(90, "").instructions}; }
inline GpuFeatures rtx50(int sms) { return {sms, 101376, generation_of(120, "").instructions}; }

inline const GpuFeatures kHopper = hopper(132);
inline const GpuFeatures kRtx5090 = rtx50(170);

}  // namespace lockstep::cuda
