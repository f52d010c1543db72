#include "backend/cuda/gemm/plan.h"

namespace lockstep::cuda {

int choose_k_parts(int row_tiles, int k_tiles, bool gated) {
  constexpr int kEnoughWarps = 1024;
  constexpr int kUsualSms = 132;
  if (gated) return 1;
  const auto fits_one_round = [&](int k_parts) { return row_tiles <= kUsualSms * (kMmaWarps / k_parts); };
  int k_parts = 1;
  while (k_parts < kMaxKParts && row_tiles * k_parts < kEnoughWarps && k_tiles % (2 * k_parts) == 0 &&
         k_tiles >= 8 * k_parts && fits_one_round(2 * k_parts)) {
    k_parts *= 2;
  }
  // Two row tiles then fill a fused GEMV's twelve warps.
  if (k_parts == 4 && k_tiles % 12 == 0 && fits_one_round(6)) return 6;
  if (k_parts == 1 && k_tiles % 3 == 0 && k_tiles >= 24 && fits_one_round(3)) return 3;
  return k_parts;
}

}  // namespace lockstep::cuda
