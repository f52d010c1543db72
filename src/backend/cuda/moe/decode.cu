// MoE decode for experts whose weights are expanded to BF16. decode_layer.cuh describes it.
#include "backend/cuda/moe/decode_layer.cuh"

namespace lockstep::cuda {
namespace {

template <class WeightTile>
class ExpandedGemv {
 public:
  __device__ ExpandedGemv(const ExpertBlock& block, const ExpertMatrix& matrix, int /*place*/, const TileRun& run)
      : block_(block), k_tiles_(matrix.shape.k_tiles), choice_(run.choice) {}

  __device__ float2 multiply_input(WarpRing& ring, bool /*is_live*/) const {
    return multiply_row_tile<WeightTile>(ring, k_tiles_, block_.input_row(), false, [] {});
  }

  __device__ float2 multiply_inner(WarpRing& ring, bool /*is_live*/, bool is_first, int team) const {
    const uint32_t row = shared_address(dynamic_shared()) + inner_offset();
    return multiply_row_tile<WeightTile>(ring, k_tiles_, row, is_first, [&] { receive_inner(team); });
  }

  // The teams share the receiving of each inner row.
  __device__ void receive_inner(int team) const {
    const ExpertSchedule& plan = block_.plan;
    const int first = team * plan.team_units;
    receive_units(shared_at<uint4>(inner_offset()) + first,
                  reinterpret_cast<const uint4*>(block_.sent_inner(block_.own_copy(), choice_)) + first,
                  min(plan.team_units, k_tiles_ * kTileCols / 8 - first));
    if (plan.down.warps > plan.choices) sync_threads(kInnerRowsBarrier, 32 * plan.down.warps);
  }

 private:
  __device__ int inner_offset() const { return block_.plan.inner_offset + 2 * choice_ * block_.plan.inner_stride; }

  const ExpertBlock& block_;
  const int k_tiles_;
  const int choice_;
};

// Routers are seldom quantised.
constexpr PackingSet router_packings(PackingSet of_experts) {
  return of_experts == kAnyPacking ? kAnyPacking : only(Packing::kBf16);
}

template <PackingSet kPackings>
struct ExpandedExperts {
  static constexpr PackingSet kRouterPackings = router_packings(kPackings);
  static constexpr bool kInWarpgroups = false;

  __device__ static void ready_input(const ExpertBlock& /*block*/) {}

  template <class Work>
  __device__ __forceinline__ static void visit(Packing packing, Work work) {
    visit_weight_tile_in<kPackings>(
        packing, [&]<class WeightTile>(WeightTile)
                     __attribute__((always_inline)) { work(std::type_identity<ExpandedGemv<WeightTile>>{}); });
  }
};

// The bounds leave a thread 80 registers, with which twelve warps fit beside a fused GEMV.
template <PackingSet kPackings>
__global__ void __launch_bounds__(32 * kMostExpertWarps, 1) moe_decode(const __grid_constant__ MoeDecodeArgs args) {
  DecodeLayer<ExpandedExperts<kPackings>>(args).run();
}

template <PackingSet kPackings, PackingSet... kOthers>
Kernel<MoeDecodeArgs> first_that_runs(PackingSet experts, PackingSet router) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (!includes(kPackings, experts) || !includes(router_packings(kPackings), router)) {
      return first_that_runs<kOthers...>(experts, router);
    }
  }
  return moe_decode<kPackings>;
}

}  // namespace

// Layers of 4-bit experts are so short that fetching their code counts, so each such packing has a kernel to itself.
Kernel<MoeDecodeArgs> moe_decode_kernel(PackingSet experts, PackingSet router) {
  using enum Packing;
  return first_that_runs<only(kNvfp4), only(kMxfp4), only(kInt4), only(kInt4Offset), kWithoutCodebooks, kAnyPacking>(
      experts, router);
}

}  // namespace lockstep::cuda
