#include "backend/cuda/product_chain.h"

#include <algorithm>

namespace lockstep::cuda {

void ProductChain::add(ChainLink link, bool dependent, Label label) {
  if (args_.link_count == kMaxChainLinks || args_.links[0].tokens != link.tokens) gpu_.release_held();
  if (!gpu_.is_holding()) {
    args_ = {.counter = gpu_.counters(), .memory = plan_chain_memory(link.tokens, gpu_.machine())};
    gpu_.hold([this] { launch(); });
  } else if (dependent) {
    link.meeting = ++args_.meetings;
  } else {
    const ChainLink& previous = args_.links[args_.link_count - 1];
    link.first_block = (previous.first_block + previous.plan.items) % gpu_.resident_blocks();
  }
  link.trace = gpu_.trace();  // TUNING
  link.stamp = gpu_.next_stamp(std::move(label));
  args_.links[args_.link_count++] = link;
}

void ProductChain::launch() {
  gpu_.launch_stamped(chain_kernel(), {gpu_.resident_blocks(), 1, 32 * (kNarrowWarps + 1), args_.memory.shared_bytes()},
                      args_);
}

}  // namespace lockstep::cuda
