#pragma once

// The definition of sampling, shared by the host and the GPU. Every sum is over integers and every choice is a
// maximum with ties to the lower id, so the result does not depend on the order in which tokens are visited.

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "backend/step.h"
#include "base/host_device.h"

namespace lockstep::sampling {

// A token this far below the best is never drawn.
inline constexpr float kMaxGap = 27;
// Beyond this gap a token's mass is zero.
inline constexpr float kMasslessGap = 28;
inline constexpr float kUnitMass = 0x1p40F;
inline constexpr float kLn2 = 0.693147182F;

template <class To, class From>
LOCKSTEP_HOST_DEVICE inline To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

// exp(-gap) for gap in [0, 87]; exactly 1 at 0.
LOCKSTEP_HOST_DEVICE inline float exp_negative(float gap) {
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = fmaf(gap, -1.44269502F, kRounder);
  const float power = shifted - kRounder;
  const float rest = fmaf(power, -1.42860677e-6F, fmaf(power, -0.693145752F, -gap));
  float series = fmaf(1.0F / 5040, rest, 1.0F / 720);
  series = fmaf(series, rest, 1.0F / 120);
  series = fmaf(series, rest, 1.0F / 24);
  series = fmaf(series, rest, 1.0F / 6);
  series = fmaf(series, rest, 0.5F);
  series = fmaf(series, rest, 1.0F);
  series = fmaf(series, rest, 1.0F);
  return same_bits<float>(same_bits<uint32_t>(series) + (same_bits<uint32_t>(shifted) << 23));
}

// log((1 + s) / (1 - s)) for |s| <= 0.172.
LOCKSTEP_HOST_DEVICE inline float log_ratio(float s) {
  const float square = s * s;
  float series = fmaf(2.0F / 9, square, 2.0F / 7);
  series = fmaf(series, square, 2.0F / 5);
  series = fmaf(series, square, 2.0F / 3);
  return fmaf(series, square, 2.0F) * s;
}

// log(x) for a positive, normal x.
LOCKSTEP_HOST_DEVICE inline float log_positive(float x) {
  constexpr int32_t kSqrtHalfBits = 0x3f3504f3;
  const int32_t bits = same_bits<int32_t>(x);
  const int32_t power = (bits - kSqrtHalfBits) >> 23;
  const auto mantissa = same_bits<float>(bits - power * (1 << 23));
  return fmaf(static_cast<float>(power), kLn2, log_ratio((mantissa - 1) / (mantissa + 1)));
}

// ---- Raw logprobs, from the unmodified logits ----

// A logit that is not finite becomes the best of its row, which is how logprob() learns of it.
LOCKSTEP_HOST_DEVICE inline float clean_logit(float logit) { return fabsf(logit) <= FLT_MAX ? logit : INFINITY; }

// Equal infinities are no distance apart.
LOCKSTEP_HOST_DEVICE inline float gap_below(float best, float logit) { return logit == best ? 0.0F : best - logit; }

// A token's probability relative to the best token's, in units of 2^-40.
LOCKSTEP_HOST_DEVICE inline uint64_t mass(float gap) {
  return static_cast<uint64_t>(exp_negative(gap < kMasslessGap ? gap : kMasslessGap) * kUnitMass);
}

// log(total_mass / 2^40), in double so that a near-certain token's logprob keeps its precision.
LOCKSTEP_HOST_DEVICE inline double log_total(uint64_t total_mass) {
  constexpr int64_t kSqrtHalfBits = 0x3fe6a09e667f3bcd;
  const auto bits = same_bits<int64_t>(static_cast<double>(total_mass) * 0x1p-40);
  const int64_t power = (bits - kSqrtHalfBits) >> 52;
  const auto mantissa = same_bits<double>(bits - power * (int64_t{1} << 52));
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = fma(2.0 / 13, s * s, 2.0 / 11);
  series = fma(series, s * s, 2.0 / 9);
  series = fma(series, s * s, 2.0 / 7);
  series = fma(series, s * s, 2.0 / 5);
  series = fma(series, s * s, 2.0 / 3);
  series = fma(series, s * s, 2.0);
  return fma(static_cast<double>(power), 0.6931471805599453, series * s);
}

// `logit` and `best` are clean. NaN if any logit of the row is not finite.
LOCKSTEP_HOST_DEVICE inline float logprob(float logit, float best, double log_of_total) {
  if (best > FLT_MAX) return NAN;
  return static_cast<float>(0.0 - static_cast<double>(gap_below(best, logit)) - log_of_total);
}

// ---- Drawing, from the edited logits ----

// A token's count is its uses in the reply, plus this if the prompt has it.
inline constexpr float kPromptCount = 0.5F;

// For a token that has a count or an edit. Any use brings the repetition penalty, and uses in the reply the other two.
LOCKSTEP_HOST_DEVICE inline float apply_edit(float logit, float count, const LogitEdit& edit,
                                             const StepOutput& output) {
  count += static_cast<float>(edit.uses);
  if (count > 0) logit = logit > 0 ? logit / output.repetition_penalty : logit * output.repetition_penalty;
  const float uses = floorf(count);
  return logit + (uses > 0 ? edit.add - (output.frequency_penalty * uses + output.presence_penalty) : edit.add);
}

LOCKSTEP_HOST_DEVICE inline bool mask_allows(const uint32_t* mask, TokenId token) {
  return ((mask[token >> 5] >> (token & 31)) & 1U) != 0;
}

// Cleans a logit after its edit. Only a masked token is -infinity, so any allowed token beats it.
// When the mask allows nothing, all tokens tie.
LOCKSTEP_HOST_DEVICE inline float candidate_logit(float edited, bool allowed) {
  if (!allowed) return -INFINITY;
  return edited > -FLT_MAX ? edited : -FLT_MAX;
}

// `inverse_temperature` is 1.0F / temperature. Only a gap below kMaxGap can be drawn.
LOCKSTEP_HOST_DEVICE inline float tempered_gap(float best, float candidate, float inverse_temperature) {
  return candidate == best ? 0.0F : (best - candidate) * inverse_temperature;
}

// Top-k and top-p cut between keys, so tokens with equal keys stay or go together.
LOCKSTEP_HOST_DEVICE inline uint32_t gap_key(float gap) { return static_cast<uint32_t>(gap * 0x1p27F); }

// The mass that top-p must reach, out of what top-k kept. A top_p of 1 or more cuts nothing and skips this.
LOCKSTEP_HOST_DEVICE inline uint64_t top_p_target(float top_p, uint64_t kept_mass) {
  if (!(top_p > 0)) return 1;
  const auto target = static_cast<uint64_t>(ceil(static_cast<double>(top_p) * static_cast<double>(kept_mass)));
  return target < kept_mass ? target : kept_mass;
}

// The largest gap that min-p keeps.
LOCKSTEP_HOST_DEVICE inline float min_p_gap(float min_p) {
  if (!(min_p >= FLT_MIN)) return kMaxGap;
  return min_p < 1 ? -log_positive(min_p) : 0.0F;
}

// Whether top-k, top-p or min-p has a say in the draw.
LOCKSTEP_HOST_DEVICE inline bool truncates(const StepOutput& output) {
  return output.temperature > 0 && (output.top_k > 0 || output.top_p < 1 || output.min_p >= FLT_MIN);
}

// The distribution that a token was drawn from, over the candidate logits. It defines processed logprobs and the
// sampling mask. A greedy draw's logprobs are those at temperature 1.
struct Distribution {
  // `key_limit` is the largest key that top-k and top-p kept.
  LOCKSTEP_HOST_DEVICE Distribution(const StepOutput& output, float best, uint32_t key_limit)
      : best(best),
        inverse_temperature(output.temperature > 0 ? 1.0F / output.temperature : 1.0F),
        largest_gap(min_p_gap(output.min_p)),
        key_limit(key_limit),
        is_truncated(truncates(output)) {}

  LOCKSTEP_HOST_DEVICE float gap(float candidate) const { return tempered_gap(best, candidate, inverse_temperature); }
  // Whether a draw at a temperature above 0 can give it.
  LOCKSTEP_HOST_DEVICE bool can_draw(float candidate) const {
    return gap(candidate) < kMaxGap && gap(candidate) <= largest_gap && gap_key(gap(candidate)) <= key_limit;
  }
  // Without truncation even tokens beyond kMaxGap count. So with nothing set, processed logprobs have the raw bits.
  LOCKSTEP_HOST_DEVICE bool has_logprob(float candidate) const {
    if (is_truncated) return can_draw(candidate);
    return gap(candidate) < kMaxGap || (candidate > -FLT_MAX && gap(candidate) <= FLT_MAX);
  }
  // The total is the mass of all the tokens that have a logprob.
  LOCKSTEP_HOST_DEVICE float logprob(float candidate, double log_of_total) const {
    return static_cast<float>(0.0 - static_cast<double>(gap(candidate)) - log_of_total);
  }

  float best;
  float inverse_temperature;
  float largest_gap;
  uint32_t key_limit;
  bool is_truncated;
};

LOCKSTEP_HOST_DEVICE inline uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

inline constexpr uint64_t kGoldenStep = 0x9e3779b97f4a7c15ULL;

// The part of the noise that all tokens of one draw share.
LOCKSTEP_HOST_DEVICE inline uint64_t noise_stream(uint64_t seed, int32_t choice, int32_t position) {
  const uint64_t counter = (uint64_t{static_cast<uint32_t>(choice)} << 32) | static_cast<uint32_t>(position);
  return scramble(scramble(seed + kGoldenStep) + counter * kGoldenStep);
}

LOCKSTEP_HOST_DEVICE inline uint64_t noise_bits(uint64_t stream, TokenId token) {
  return scramble(stream + (static_cast<uint64_t>(token) + 1) * kGoldenStep);
}

// -log(-log(1 - v)) for v uniform inside (0, 1). A float is densest near 0, which is where the draws that win lie:
// the noise reaches 33.3, beyond kMaxGap.
LOCKSTEP_HOST_DEVICE inline float gumbel(uint64_t bits) {
  constexpr float kBelowOne = 0x1.fffffep-1F;
  float v = static_cast<float>(static_cast<int64_t>((bits >> 16) | 1U)) * 0x1p-48F;
  v = v < kBelowOne ? v : kBelowOne;
  return -log_positive(v < 0.25F ? log_ratio(v / (2 - v)) : -log_positive(1 - v));
}

// Above gumbel(bits), and far cheaper. gumbel is below -log(v), and a float's bits read as a fixed-point number are
// below its binary logarithm.
LOCKSTEP_HOST_DEVICE inline float gumbel_ceiling(uint64_t bits) {
  constexpr float kRoomForRounding = 0.01F;
  const auto scaled_log = same_bits<int32_t>(static_cast<float>(static_cast<uint32_t>(bits >> 32)));
  return fmaf(static_cast<float>(scaled_log), -kLn2 * 0x1p-23F, (127 + 32) * kLn2 + kRoomForRounding);
}

// The kept token with the highest score is drawn.
LOCKSTEP_HOST_DEVICE inline float draw_score(uint64_t stream, TokenId token, float gap) {
  return gumbel(noise_bits(stream, token)) - gap;
}

}  // namespace lockstep::sampling
