#include "backend/cuda/latent.h"

namespace lockstep::cuda {

void attend_latent(Gpu&, StepRunner&, const DeviceRows&, const DeviceRows&, const DeviceRows&, const LatentWeights&,
                   const DeviceCache&, DeviceRows&) {
  fail("the CUDA back end does not run latent attention");
}

int64_t latent_spill_bytes(const CacheShape&, int) { return 0; }

}  // namespace lockstep::cuda
