#include "text/length_check.h"

#include <algorithm>

#include "base/context_overflow.h"

namespace lockstep {
namespace {

constexpr size_t kLeastSampleBytes = size_t{64} << 10U;
constexpr size_t kUsualBytesPerToken = 4;
// The most by which cutting a prompt may raise its count, since only the tokens near a cut change.
constexpr size_t kTokensChangedByCut = 1024;

}  // namespace

void refuse_far_too_long(size_t bytes, int context, const std::function<size_t(size_t bytes)>& count_sample) {
  for (size_t size = std::max(kLeastSampleBytes, kUsualBytesPerToken * context); size <= bytes / 2; size *= 2) {
    const size_t count = count_sample(size);
    if (count <= kTokensChangedByCut + context) continue;
    throw ContextOverflow(static_cast<int>(count - kTokensChangedByCut), context, ContextOverflow::Count::kAtLeast);
  }
}

}  // namespace lockstep
