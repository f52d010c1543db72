#include "backend/cuda/plan/latent_plan.h"

#include "base/error.h"

namespace lockstep::cuda {

void LatentSections::add_layout(std::vector<int>&) const {}
LatentSections append_latent(std::vector<int32_t>&, const Step&, const LatentGeometry&, const Machine&) { return {}; }
int64_t layer_bytes(const LatentShape&) { return 0; }
void check_shape(const LatentShape&) { fail("the CUDA back end does not run latent attention"); }

}  // namespace lockstep::cuda
