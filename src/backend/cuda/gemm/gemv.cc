#include "backend/cuda/gemm/gemv.h"

#include <algorithm>

#include "backend/cuda/gemm/native/arguments.h"

namespace lockstep::cuda {

void ProductChain::add(ChainLink link, bool dependent, Label label) {
  if (args_.link_count == kMaxChainLinks || args_.links[0].tokens != link.tokens) gpu_.release_held();
  if (!gpu_.is_holding(this)) {
    gpu_.hold(this, [this] { launch(); });
    args_ = {.counter = gpu_.counters()};
  } else if (dependent) {
    link.meeting = ++args_.meetings;
  } else {
    const ChainLink& previous = args_.links[args_.link_count - 1];
    link.first_block = (previous.first_block + previous.plan.items) % gpu_.resident_blocks();
  }
  link.stamp = gpu_.next_stamp(std::move(label));
  args_.links[args_.link_count++] = link;
}

void ProductChain::launch() {
  int stage_bytes = 0;
  bool has_fp8 = false;
  for (const ChainLink& link : std::span(args_.links, args_.link_count)) {
    stage_bytes = std::max(stage_bytes, link.plan.stage_bytes);
    has_fp8 = has_fp8 || link.shape.packing == Packing::kNativeFp8;
  }
  args_.memory = plan_chain_memory(args_.links[0].tokens, stage_bytes, has_fp8, gpu_.machine());
  gpu_.launch_stamped(has_fp8 ? fp8_chain_kernel() : chain_kernel(),
                      {gpu_.resident_blocks(), 1, kChainThreads, args_.memory.shared_bytes}, args_);
}

}  // namespace lockstep::cuda
