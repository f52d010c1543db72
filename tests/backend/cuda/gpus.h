#pragma once

#include <string_view>
#include <vector>

#include "backend/cuda/runtime/features.h"

namespace lockstep::cuda {

inline constexpr std::string_view kAllTargets = "80,86,89,90,100,120,ptx";

inline GpuFeatures card(int capability, int sms, int shared_kib) {
  return {sms, shared_kib << 10, generation_of(capability, "", kAllTargets).instructions};
}
inline GpuFeatures hopper(int sms) { return card(90, sms, 227); }
inline GpuFeatures rtx50(int sms) { return card(120, sms, 99); }

inline const GpuFeatures kHopper = hopper(132);
inline const GpuFeatures kRtx5090 = rtx50(170);
inline const GpuFeatures kA100 = card(80, 108, 163);
inline const GpuFeatures kRtx3060 = card(86, 28, 99);
inline const GpuFeatures kRtx3090 = card(86, 82, 99);
inline const GpuFeatures kRtx4060 = card(89, 24, 99);
inline const GpuFeatures kRtx4090 = card(89, 128, 99);
inline const GpuFeatures kRtx5060 = rtx50(30);
inline const GpuFeatures kB200 = card(100, 148, 227);

// The real cards, after any imagined ones that a test adds.
inline std::vector<GpuFeatures> real_cards(std::vector<GpuFeatures> cards = {}) {
  cards.insert(cards.end(), {kHopper, kA100, kRtx3060, kRtx3090, kRtx4060, kRtx4090, kRtx5060, kRtx5090, kB200});
  return cards;
}

}  // namespace lockstep::cuda
