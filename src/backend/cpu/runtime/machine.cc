#include "backend/cpu/runtime/machine.h"

#include <cpuid.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/host_limits.h"

namespace lockstep {
namespace {

bool has_f16c() {
  std::array<unsigned, 4> words{};
  return __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]) != 0 && (words[2] & bit_F16C) != 0;
}

}  // namespace

bool cpu_supports(InstructionSet set) {
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  if (set == InstructionSet::kAvx2) return has_avx2;
  if (set != InstructionSet::kAvx512) return true;
  return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

namespace cpu {

const Kernels& choose_kernels(InstructionSet set) {
  using enum InstructionSet;
  if (set == kBest) set = cpu_supports(kAvx512) ? kAvx512 : (cpu_supports(kAvx2) ? kAvx2 : kPortable);
  if (!cpu_supports(set)) fail("this processor lacks {}", set == kAvx2 ? "AVX2 with FMA" : "AVX-512 with VNNI");
  if (set == kAvx512) return kAvx512Kernels;
  return set == kAvx2 ? kAvx2Kernels : kPortableKernels;
}

std::string processor_name() {
  std::array<unsigned, 13> words{};  // the last one ends the text
  for (size_t part = 0; part < 3; ++part) {
    unsigned* to = &words[4 * part];
    if (__get_cpuid(0x80000002U + part, to, to + 1, to + 2, to + 3) == 0) return "x86-64";
  }
  std::string name = reinterpret_cast<const char*>(words.data());
  name.erase(name.find_last_not_of(' ') + 1);
  return name.erase(0, name.find_first_not_of(' '));
}

double measure_read_speed(Processor processor) {
  constexpr int64_t kPieceBytes = int64_t{2} << 20;
  constexpr int kPasses = 5;
  const int64_t pieces = std::clamp<int64_t>(available_host_bytes() / 4 / kPieceBytes, 32, 512);
  const Mapping memory(pieces * kPieceBytes, PageSize::kHuge);
  const auto piece = [&](int64_t index) { return memory.data() + index * kPieceBytes; };
  processor.pool.for_each(pieces, 1, [&](int64_t index, int) { memset(piece(index), 1, kPieceBytes); });
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    processor.pool.for_each(pieces, 1,
                            [&](int64_t index, int) { processor.kernels.read_all(piece(index), kPieceBytes); });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(memory.bytes()) / elapsed.count());
  }
  return best;
}

}  // namespace cpu
}  // namespace lockstep
