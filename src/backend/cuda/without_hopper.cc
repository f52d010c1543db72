// A build without Hopper's target leaves out the wgmma_*.cu files, so their getters are defined here. No card that such
// a build accepts has kWgmma, and so no plan asks for one.
#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/delta/arguments.h"
#include "backend/cuda/gemm/gemv_arguments.h"
#include "backend/cuda/gemm/wgmma/arguments.h"
#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/moe/decode_arguments.h"
#include "backend/cuda/moe/grouped_arguments.h"
#include "base/error.h"

#if !LOCKSTEP_HAS_HOPPER

namespace lockstep::cuda {
namespace {

[[noreturn]] void absent() { fail("a kernel needs wgmma, which this program was built without"); }

}  // namespace

KernelShape<AttentionArgs> wgmma_prefill_kernel(int, KvType) { absent(); }
KernelShape<DeltaArgs> delta_wgmma_scan_kernel(bool, int) { absent(); }
KernelShape<LatentArgs> wgmma_mla_kernel(int) { absent(); }
Kernel<GemvArgs> fp8_gemv_kernel(bool) { absent(); }
Kernel<WgmmaArgs> expanding_gemm_kernel(Packing, const WgmmaTile&) { absent(); }
Kernel<WgmmaArgs> fp8_gemm_kernel(const WgmmaTile&) { absent(); }
Kernel<MoeDecodeArgs> fp8_moe_decode_kernel() { absent(); }
Kernel<GroupedArgs> expanded_experts_kernel() { absent(); }
Kernel<GroupedArgs> fp8_experts_kernel() { absent(); }

}  // namespace lockstep::cuda

#endif
