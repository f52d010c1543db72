#include "backend/cuda/gemm/held_norm.h"

#include <algorithm>

#include "base/integers.h"

namespace lockstep::cuda {
namespace {

Addend addend_of(const NormalizeArgs& args) {
  if (args.experts.choices != nullptr) return Addend::kExperts;
  return args.partials.sums != nullptr ? Addend::kPartials : Addend::kRows;
}

int threads_for_one_round(const NormalizeArgs& args) {
  return round_up(ceil_div(args.width, 4 * normalize_pieces(addend_of(args))), 32);
}

constexpr int kMostThreads = 1024;

double bytes_for_each_value(const NormalizeRowsArgs& args) {
  const int expert_rows = args.experts.active + (args.experts.shared != nullptr ? 1 : 0);
  const int addend = 4 * args.partials.planes + 2 * expert_rows + (args.update != nullptr ? 2 : 0);
  return 6 + (addend > 0 ? addend + 4 : 0) + (args.quantized.columns > 0 ? 1 : 0);
}

}  // namespace

void HeldNorm::hold(const NormalizeArgs& args, int tokens) {
  gpu_.hold(this, [this] { launch(); });
  args_ = {args};
  tokens_ = tokens;
}

bool HeldNorm::release_quantizing(const Bf16* rows, int tokens, const Fp8Rows& quantized) {
  if (!gpu_.is_holding(this) || args_.normalized != rows || tokens_ != tokens) return false;
  if (threads_for_one_round(args_) > kMostThreads) return false;
  args_.quantized = quantized;
  gpu_.release_held();
  return true;
}

void HeldNorm::launch() {
  constexpr int64_t kMostCachedBytes = 16 << 20;
  args_.streams_residual = int64_t{4} * tokens_ * args_.width > kMostCachedBytes;
  const bool quantizes = args_.quantized.columns > 0;
  // Many small blocks fill the SMs more evenly than a few large ones.
  const int most_threads = quantizes || tokens_ <= gpu_.features().sms ? kMostThreads : 256;
  const Grid grid{tokens_, 1, std::min(threads_for_one_round(args_), most_threads), args_.width / kNormGroup * 4};
  gpu_.launch(
      normalize_kernel(addend_of(args_)), grid, args_,
      {quantizes ? "normalize and quantize" : "normalize", bytes_for_each_value(args_) * tokens_ * args_.width});
}

}  // namespace lockstep::cuda
