#pragma once

#include "backend/cuda/moe/weights.h"
#include "backend/cuda/gemm/gemm.h"

namespace lockstep::cuda {

// The launches of one call of an expert layer. Routing stays on the GPU, so they depend on the token count alone.
class ExpertLayer {
 public:
  ExpertLayer(Gpu& gpu, Products& products, const DeviceExperts& experts, const DeviceRows& in,
              const DeviceRows& routed_by, ExpertTraffic* traffic);
  // Few tokens leave `square_sums` in place of the ending's scales.
  void add_normalize(NormalizeArgs ending, float* square_sums);
  void mix(float* branch);

 private:
  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(gpu_.spill().as() + offset);
  }
  bool is_few() const { return in_.count <= kNarrowTokens; }
  double reached_experts() const;
  Label grouped_label(const char* name, const PackedPanel& panel) const;
  Label few_label() const;

  void route();
  void fetch_misses();
  void run_few(const NormalizeArgs& ending, float* square_sums);
  ExpertOutputs run_grouped();

  Gpu& gpu_;
  Products& products_;
  const DeviceExperts& experts_;
  const DeviceRows& in_;
  const DeviceRows& routed_by_;
  ExpertTraffic* const traffic_;
  const ExpertShape shape_;
  const ExpertScratch scratch_;
  const int tile_tokens_;
};

}  // namespace lockstep::cuda
