#pragma once

#include <array>
#include <vector>

namespace lockstep {

// What a draft token costs on this machine at each load, learnt from the times of real steps. The unit is one
// sequence's share of a plain decode step, so a draft pays when its chance of acceptance is above its cost.
class DraftCosts {
 public:
  explicit DraftCosts(int drafters);

  double cost(int drafter, int sequences) const;
  // Whether a step without drafts is needed to keep the comparison fair.
  bool needs_plain_step(int sequences) const;

  void add_plain_step(int sequences, double seconds);
  void add_verify_step(int sequences, int drafts, double seconds);
  void add_drafting(int drafter, int sequences, int drafts, double seconds);

 private:
  using ByLoad = std::array<double, 9>;  // 1, 2-3, 4-7, ... sequences
  bool comparable(int sequences) const;
  void update(ByLoad& costs, int sequences, int drafts, double seconds) const;

  ByLoad verifying_{};
  std::vector<ByLoad> drafting_;
  double plain_seconds_ = 0;
  int plain_sequences_ = 0;
  int steps_since_plain_ = 0;
};

}  // namespace lockstep
