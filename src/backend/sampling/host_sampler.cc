#include "backend/sampling/host_sampler.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backend/sampling/math.h"
#include "base/error.h"

namespace lockstep {
namespace {

using namespace sampling;
using Candidate = HostSampler::Candidate;

constexpr size_t kLanes = 16;

// The loops below are shaped for the vectoriser. Without the FMA instruction they give the same bits, slowly.
template <class Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(const Loop& loop) {
  return loop();
}

template <class Loop>
auto vectorized(const Loop& loop) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? with_avx2(loop) : loop();
}

template <class Read>
float best_logit(std::span<const float> logits, Read read) {
  return vectorized([logits, read] {
    std::array<float, kLanes> best;
    best.fill(-INFINITY);
    size_t i = 0;
    for (; i + kLanes <= logits.size(); i += kLanes) {
#pragma GCC unroll 1
      for (size_t lane = 0; lane < kLanes; ++lane) best[lane] = std::max(best[lane], read(logits[i + lane]));
    }
    for (; i < logits.size(); ++i) best[0] = std::max(best[0], read(logits[i]));
    return *std::max_element(best.begin(), best.end());
  });
}

// The sum of mass(), in two halves of 20 bits because AVX2 cannot convert a float to 64 bits.
uint64_t total_mass(std::span<const float> logits, float best) {
  return vectorized([logits, best] {
    constexpr size_t kRun = 1024;
    uint64_t total = 0;
    for (size_t first = 0; first < logits.size(); first += kRun) {
      int32_t high_sum = 0;
      int32_t low_sum = 0;
      for (const float logit : logits.subspan(first, std::min(kRun, logits.size() - first))) {
        const float scaled = exp_negative(std::min(gap_below(best, clean_logit(logit)), kMasslessGap)) * 0x1p20F;
        const auto high = static_cast<int32_t>(scaled);
        high_sum += high;
        low_sum += static_cast<int32_t>((scaled - static_cast<float>(high)) * 0x1p20F);
      }
      total += (static_cast<uint64_t>(high_sum) << 20) + low_sum;
    }
    return total;
  });
}

// Most words of a mask allow all of their tokens or none. `candidates` start at token `first`.
void apply_mask(const uint32_t* mask, TokenId first, std::span<float> candidates) {
  const auto last = static_cast<TokenId>(first + candidates.size());
  for (TokenId begin = first, end = 0; begin < last; begin = end) {
    end = std::min(last, begin / 32 * 32 + 32);
    const uint32_t word = mask[begin / 32];
    if (word == 0) std::ranges::fill(candidates.subspan(begin - first, end - begin), candidate_logit(0, false));
    if (word == 0 || word == ~0U) continue;
    for (TokenId token = begin; token < end; ++token) {
      candidates[token - first] = candidate_logit(candidates[token - first], mask_allows(mask, token));
    }
  }
}

// Leaves logits, not yet logprobs, in `top`.
void find_top(std::span<const float> logits, std::span<TokenLogprob> top) {
  size_t held = 0;
  for (size_t token = 0; token < logits.size(); ++token) {
    if (held == top.size() && !(logits[token] > top.back().logprob)) continue;
    const float logit = clean_logit(logits[token]);
    held = std::min(held + 1, top.size());
    size_t place = held - 1;
    for (; place > 0 && top[place - 1].logprob < logit; --place) top[place] = top[place - 1];
    top[place] = {static_cast<TokenId>(token), logit};
  }
}

// Keeps the candidates up to the smallest key at which the weights so far reach `target`, found digit by digit.
template <class Weight>
void keep_until(std::vector<Candidate>& candidates, std::vector<Candidate>& undecided, uint64_t target, Weight weight) {
  constexpr uint32_t kDigits = 2048;
  const std::vector<Candidate>* pool = &candidates;
  uint32_t limit = 0;
  for (const int shift : {22, 11, 0}) {
    const auto digit_of = [shift](const Candidate& candidate) { return (gap_key(candidate.gap) >> shift) % kDigits; };
    std::array<uint64_t, kDigits> weights{};
    for (const Candidate& candidate : *pool) weights[digit_of(candidate)] += weight(candidate);
    uint32_t digit = 0;
    for (; weights[digit] < target; ++digit) target -= weights[digit];
    limit |= digit << shift;
    if (pool == &candidates) {
      undecided.clear();
      std::copy_if(candidates.begin(), candidates.end(), std::back_inserter(undecided),
                   [&](const Candidate& candidate) { return digit_of(candidate) == digit; });
      pool = &undecided;
    } else {
      std::erase_if(undecided, [&](const Candidate& candidate) { return digit_of(candidate) != digit; });
    }
  }
  std::erase_if(candidates, [limit](const Candidate& candidate) { return gap_key(candidate.gap) > limit; });
}

TokenId highest_score(std::span<const Candidate> candidates, uint64_t stream, float largest_gap) {
  TokenId winner = 0;
  float best = -INFINITY;
  for (const auto& [token, gap] : candidates) {
    // The noise is at most -log(v), which leading zeros bound: few tokens need their logarithms.
    const float noise_bound = static_cast<float>(std::countl_zero(noise_bits(stream, token)) + 2) * kLn2;
    if (gap > largest_gap || noise_bound - gap < best) continue;
    const float score = draw_score(stream, token, gap);
    if (score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

void update_counts(const CountUpdate& update, std::span<const TokenId> tokens, std::span<float> counts) {
  if (update.restarts != 0) std::ranges::fill(counts, 0.0F);
  tokens = tokens.subspan(update.first_token, update.prompt_tokens + update.reply_tokens);
  for (const TokenId token : tokens) {
    if (token >= std::ssize(counts)) fail("counted token {} is outside the vocabulary of {}", token, counts.size());
  }
  for (const TokenId token : tokens.first(update.prompt_tokens)) counts[token] = kPromptCount;
  for (const TokenId token : tokens.last(update.reply_tokens)) counts[token] += 1;
}

void check_output(const StepOutput& output, const Step& step, int vocabulary) {
  if (output.forced >= vocabulary) fail("token {} is outside the vocabulary of {}", output.forced, vocabulary);
  if (output.top_logprobs < 0 || output.top_logprobs > kMaxTopLogprobs) {
    fail("{} top logprobs were asked for; the limit is {}", output.top_logprobs, kMaxTopLogprobs);
  }
  if (output.first_edit < 0 || output.edits < 0 || output.first_edit + output.edits > std::ssize(step.edits)) {
    fail("an output's logit edits lie outside the step");
  }
  for (const LogitEdit& edit : std::span(step.edits).subspan(output.first_edit, output.edits)) {
    if (edit.token < 0 || edit.token >= vocabulary) {
      fail("edited token {} is outside the vocabulary of {}", edit.token, vocabulary);
    }
  }
  if (output.first_mask_word >= 0 && output.first_mask_word + ceil_div(vocabulary, 32) > std::ssize(step.masks)) {
    fail("an output's token mask lies outside the step");
  }
}

Sample HostSampler::sample(const StepOutput& output, const Step& step, std::span<const float> logits,
                           std::span<const float> counts) {
  return sample(output, step, logits, counts, 1, [](const auto& work) { work(0); });
}

Sample HostSampler::sample(const StepOutput& output, const Step& step, std::span<const float> logits,
                           std::span<const float> counts, int64_t pieces, const Spread& spread) {
  check_output(output, step, static_cast<int>(logits.size()));
  if (counts.size() != (output.counts < 0 ? 0 : logits.size())) fail("an output's token counts do not fit its logits");
  const bool draws = output.forced < 0;
  pieces_.resize(pieces);
  spread([&](int64_t index) {
    Piece& piece = pieces_[index];
    piece.first = static_cast<TokenId>(std::ssize(logits) * index / pieces);
    piece.logits = logits.subspan(piece.first, std::ssize(logits) * (index + 1) / pieces - piece.first);
    piece.best = best_logit(piece.logits, [](float logit) { return clean_logit(logit); });
    if (draws) piece.edit(output, step, counts);
  });
  const float best = std::ranges::max_element(pieces_, {}, &Piece::best)->best;
  const float best_edited = std::ranges::max_element(pieces_, {}, &Piece::best_edited)->best_edited;
  spread([&](int64_t index) {
    Piece& piece = pieces_[index];
    piece.mass = total_mass(piece.logits, best);
    if (draws && output.temperature > 0) piece.find_candidates(output, best_edited);
  });
  uint64_t total = 0;
  for (const Piece& piece : pieces_) total += piece.mass;
  const double log_of_total = log_total(total);
  Sample result{};
  const TokenId token = draws ? draw(output, best_edited) : output.forced;
  result.drawn = {token, logprob(clean_logit(logits[token]), best, log_of_total)};
  const std::span top = std::span(result.top).first(std::min<size_t>(output.top_logprobs, logits.size()));
  if (!top.empty()) find_top(logits, top);
  for (TokenLogprob& entry : top) entry.logprob = logprob(entry.logprob, best, log_of_total);
  return result;
}

void HostSampler::Piece::edit(const StepOutput& output, const Step& step, std::span<const float> counts) {
  edited.resize(logits.size());
  std::transform(logits.begin(), logits.end(), edited.begin(),
                 [](float logit) { return candidate_logit(logit, true); });
  for (TokenId at = 0; !counts.empty() && at < std::ssize(logits); ++at) {
    if (counts[first + at] == 0) continue;
    edited[at] = candidate_logit(apply_edit(logits[at], counts[first + at], {}, output), true);
  }
  for (const LogitEdit& edit : std::span(step.edits).subspan(output.first_edit, output.edits)) {
    const TokenId at = edit.token - first;
    if (at < 0 || at >= std::ssize(logits)) continue;
    edited[at] = candidate_logit(apply_edit(logits[at], counts.empty() ? 0 : counts[edit.token], edit, output), true);
  }
  if (output.first_mask_word >= 0) apply_mask(&step.masks[output.first_mask_word], first, edited);
  best_edited = best_logit(edited, std::identity());
}

// The top k of the vocabulary are among the top k of its pieces.
void HostSampler::Piece::find_candidates(const StepOutput& output, float best_of_all) {
  const float inverse_temperature = 1.0F / output.temperature;
  candidates.resize(edited.size());
  size_t count = 0;
  for (TokenId at = 0; at < std::ssize(edited); ++at) {
    const float gap = tempered_gap(best_of_all, edited[at], inverse_temperature);
    candidates[count] = {first + at, gap};
    count += gap < kMaxGap ? 1 : 0;
  }
  candidates.resize(count);
  keep_top(output.top_k);
}

void HostSampler::Piece::keep_top(int count) {
  if (count <= 0 || count >= std::ssize(candidates)) return;
  keep_until(candidates, undecided, count, [](const Candidate&) { return uint64_t{1}; });
}

TokenId HostSampler::draw(const StepOutput& output, float best_edited) {
  if (!(output.temperature > 0)) {
    const Piece& piece = *std::ranges::find(pieces_, best_edited, &Piece::best_edited);
    return piece.first + static_cast<TokenId>(std::ranges::find(piece.edited, best_edited) - piece.edited.begin());
  }
  Piece& all = pieces_.front();
  for (const Piece& piece : std::span(pieces_).subspan(1)) {
    all.candidates.insert(all.candidates.end(), piece.candidates.begin(), piece.candidates.end());
  }
  if (pieces_.size() > 1) all.keep_top(output.top_k);
  return vectorized([&] {
    if (output.top_p < 1) {
      const auto mass_of = [](const Candidate& candidate) { return mass(candidate.gap); };
      uint64_t kept_mass = 0;
      for (const Candidate& candidate : all.candidates) kept_mass += mass_of(candidate);
      keep_until(all.candidates, all.undecided, top_p_target(output.top_p, kept_mass), mass_of);
    }
    const uint64_t stream = noise_stream(output.seed, output.choice, output.position);
    return highest_score(all.candidates, stream, min_p_gap(output.min_p));
  });
}

}  // namespace lockstep
