#include "backend/cuda/grouped.h"

namespace lockstep::cuda {

int64_t grouped_bytes(const GroupShape&) { fail("the CUDA back end does not run grouped products"); }
std::unique_ptr<GroupedMatrix> make_grouped(Gpu&, const GroupShape&, std::span<const float>) {
  fail("the CUDA back end does not run grouped products");
}
void project_groups(Gpu&, StepRunner&, const DeviceRows&, const GroupedMatrix&, DeviceRows&) {
  fail("the CUDA back end does not run grouped products");
}

}  // namespace lockstep::cuda
