// wgmma, the asynchronous MMA of a warpgroup (four warps). B is in shared memory, and A there or in registers.
#pragma once

#include <cstdint>

namespace lockstep::cuda {

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending = 0>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on these registers across a fence or a wait.
template <int kCount>
__device__ inline void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value));
}

__device__ inline void pin(uint32_t (&values)[4]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "+r"(value));
}

// The descriptor of an operand in shared memory, as rows under the 128-byte swizzle. Its fields count 16 bytes:
//   bits 0-13: address    16-29: `panel_bytes`    32-45: stride of eight rows, 1,024    62-63: swizzle mode
// Adding 2 moves to the next k16 step. A transposed operand finds its next 64 values `panel_bytes` further on.
__device__ inline uint64_t swizzled_tile_descriptor(uint32_t address, int panel_bytes = 16) {
  return (address & 0x3ffff) >> 4 | uint64_t(panel_bytes >> 4) << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

// Inputs are listed as read-write operands so that they come first and the accumulators always start at %6.
// clang-format off
#define LOCKSTEP_NAMES_8 "%6,%7,%8,%9,%10,%11,%12,%13"
#define LOCKSTEP_NAMES_16 LOCKSTEP_NAMES_8 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define LOCKSTEP_NAMES_32 LOCKSTEP_NAMES_16 ",%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37"
#define LOCKSTEP_NAMES_64 LOCKSTEP_NAMES_32 ",%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53" \
  ",%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69"
#define LOCKSTEP_NAMES_88 LOCKSTEP_NAMES_64 ",%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85" \
  ",%86,%87,%88,%89,%90,%91,%92,%93"
#define LOCKSTEP_NAMES_128 LOCKSTEP_NAMES_88 ",%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109" \
  ",%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125" \
  ",%126,%127,%128,%129,%130,%131,%132,%133"
#define LOCKSTEP_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define LOCKSTEP_SUMS_16(i) LOCKSTEP_SUMS_8(i), LOCKSTEP_SUMS_8(i + 8)
#define LOCKSTEP_SUMS_32(i) LOCKSTEP_SUMS_16(i), LOCKSTEP_SUMS_16(i + 16)
#define LOCKSTEP_SUMS_64(i) LOCKSTEP_SUMS_32(i), LOCKSTEP_SUMS_32(i + 32)
#define LOCKSTEP_SUMS_88(i) LOCKSTEP_SUMS_64(i), LOCKSTEP_SUMS_16(i + 64), LOCKSTEP_SUMS_8(i + 80)
#define LOCKSTEP_SUMS_128(i) LOCKSTEP_SUMS_64(i), LOCKSTEP_SUMS_64(i + 64)
#define LOCKSTEP_WGMMA(name, columns, sums, transposed) \
  __device__ inline void name(float (&d)[sums], uint32_t (&a)[4], uint64_t b, int accumulate) { \
    asm volatile("{.reg .pred keep; setp.ne.b32 keep, %5, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" LOCKSTEP_NAMES_##sums "}," \
                 "{%0, %1, %2, %3}, %4, keep, 1, 1, " #transposed ";}" \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(accumulate), LOCKSTEP_SUMS_##sums(0)); \
  }
LOCKSTEP_WGMMA(wgmma, 16, 8, 0)
LOCKSTEP_WGMMA(wgmma, 32, 16, 0)
LOCKSTEP_WGMMA(wgmma, 64, 32, 0)
LOCKSTEP_WGMMA(wgmma, 128, 64, 0)
LOCKSTEP_WGMMA(wgmma, 176, 88, 0)
LOCKSTEP_WGMMA(wgmma, 256, 128, 0)
LOCKSTEP_WGMMA(wgmma_transposed, 64, 32, 1)
LOCKSTEP_WGMMA(wgmma_transposed, 128, 64, 1)
LOCKSTEP_WGMMA(wgmma_transposed, 256, 128, 1)

// With A in shared memory too.
__device__ inline void wgmma(float (&d)[32], uint64_t a, uint64_t b, int accumulate) {
  asm volatile("{.reg .pred keep; setp.ne.b32 keep, %34, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5," LOCKSTEP_NAMES_16
               ",%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, keep, 1, 1, 0, 0;}"
               : LOCKSTEP_SUMS_32(0) : "l"(a), "l"(b), "r"(accumulate));
}
// clang-format on

}  // namespace lockstep::cuda
