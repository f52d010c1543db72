#include "backend/cuda/streams.h"

namespace lockstep::cuda {

void Streams::project_floats(const Rows&, const Vector&, Rows&) {
  fail("the CUDA back end does not run project_floats");
}
void Streams::scale(Rows&, float) { fail("the CUDA back end does not run scale"); }
void Streams::soft_cap(Rows&, float) { fail("the CUDA back end does not run soft_cap"); }
void Streams::merge_branches(Rows&, const Norm&, const Rows&, const Norm&) {
  fail("the CUDA back end does not run merge_branches");
}
void Streams::add_branch(const Rows&, const Norm&, Rows&, float, const Norm&, Rows&) {
  fail("the CUDA back end does not run add_branch");
}
void Streams::gather_streams(const Rows&, const MixingWeights*, Rows&, Rows&, const Norm&, Rows&) {
  fail("the CUDA back end does not run gather_streams");
}
void Streams::scatter_streams(const Rows&, const Rows*, Rows&) {
  fail("the CUDA back end does not run scatter_streams");
}

}  // namespace lockstep::cuda
