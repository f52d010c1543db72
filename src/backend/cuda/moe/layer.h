#pragma once

#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/moe/weights.h"

namespace lockstep::cuda {

// The launches of one call of an expert layer. Routing stays on the GPU, so they depend on the token count alone.
class ExpertLayer {
 public:
  ExpertLayer(Gpu& gpu, Gemms& gemms, const DeviceExperts& experts, const DeviceRows& in, const DeviceRows& routed_by,
              ExpertTraffic* traffic);
  // Few tokens leave `square_sums` in place of the ending's scales.
  void add_normalize(NormalizeArgs ending, float* square_sums);
  void mix(float* branch);

 private:
  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(gpu_.workspace().as() + offset);
  }
  bool is_decode() const { return in_.count <= kGemvTokens; }
  double reached_experts() const;
  Label grouped_label(const char* name, const PackedSubmatrix& sub) const;
  Label decode_label() const;

  void route();
  void fetch_misses();
  void run_decode(const NormalizeArgs& ending, float* square_sums);
  ExpertOutputs run_grouped();

  Gpu& gpu_;
  Gemms& gemms_;
  const DeviceExperts& experts_;
  const DeviceRows& in_;
  const DeviceRows& routed_by_;
  ExpertTraffic* const traffic_;
  const ExpertShape shape_;
  const ExpertWorkspace offsets_;
  const int tile_tokens_;
};

}  // namespace lockstep::cuda
