#pragma once

namespace lockstep {

// The share of recent guesses that were right.
class HitRate {
 public:
  // `memory` is about how many guesses count; the prior weighs as two.
  HitRate(float prior, float memory) : hits_(2 * prior), decay_(1 - 1 / memory) {}

  float rate() const { return hits_ / guesses_; }
  void add(bool hit) { add_share(hit ? 1 : 0); }
  void add_share(float share_of_a_hit) {
    hits_ = hits_ * decay_ + share_of_a_hit;
    guesses_ = guesses_ * decay_ + 1;
  }

 private:
  float hits_;
  float guesses_ = 2;
  float decay_;
};

}  // namespace lockstep
