#include "backend/sampling/host_sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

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
template <class Gap>
uint64_t total_mass(std::span<const float> logits, Gap gap_of) {
  return vectorized([logits, gap_of] {
    constexpr size_t kRun = 1024;
    uint64_t total = 0;
    for (size_t first = 0; first < logits.size(); first += kRun) {
      int32_t high_sum = 0;
      int32_t low_sum = 0;
      for (const float logit : logits.subspan(first, std::min(kRun, logits.size() - first))) {
        const float scaled = exp_negative(std::min(gap_of(logit), kMasslessGap)) * 0x1p20F;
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

// The drawn token and the top ones, among the tokens whose logits are above -infinity.
template <class Logprob>
Sample describe(const StepOutput& output, TokenId drawn, std::span<const float> logits, Logprob logprob_of) {
  Sample sample{.drawn = {drawn, logprob_of(logits[drawn])}};
  std::vector<TokenLogprob>& top = sample.top;
  float to_beat = -INFINITY;
  for (TokenId token = 0; output.top_logprobs > 0 && token < std::ssize(logits); ++token) {
    if (!(logits[token] > to_beat)) continue;
    if (std::ssize(top) == output.top_logprobs) top.pop_back();
    top.insert(std::ranges::upper_bound(top, logits[token], std::greater(), &TokenLogprob::logprob),
               {token, logits[token]});
    if (std::ssize(top) == output.top_logprobs) to_beat = top.back().logprob;
  }
  for (TokenLogprob& entry : top) entry.logprob = logprob_of(entry.logprob);
  if (!output.keep_rank) return sample;
  sample.rank = vectorized([logits, drawn, own = logits[drawn]] {
    int32_t rank = 1;
    for (const float logit : logits.first(drawn)) rank += logit >= own ? 1 : 0;
    for (const float logit : logits.subspan(drawn)) rank += logit > own ? 1 : 0;
    return rank;
  });
  return sample;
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
  if (output.sampling_mask_words != 0 && output.sampling_mask_words != ceil_div(vocabulary, 32)) {
    fail("a sampling mask of {} words does not fit the vocabulary of {}", output.sampling_mask_words, vocabulary);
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
  const bool is_processed = draws && output.processed_logprobs && best <= FLT_MAX;
  spread([&](int64_t index) {
    Piece& piece = pieces_[index];
    const auto raw_gap = [best](float logit) { return gap_below(best, clean_logit(logit)); };
    if (!is_processed) piece.mass = total_mass(piece.logits, raw_gap);
    if (draws && output.temperature > 0) piece.find_candidates(output, best_edited);
  });
  const TokenId token = draws ? draw(output, best_edited) : output.forced;
  const auto raw_sample = [&] {
    return describe(output, token, logits,
                    [best, total = log_of_mass()](float logit) { return logprob(clean_logit(logit), best, total); });
  };
  Sample result = is_processed ? processed_sample(output, token, best_edited, spread) : raw_sample();
  if (draws && output.sampling_mask_words > 0) result.sampling_mask = sampling_mask(output, token);
  return result;
}

double HostSampler::log_of_mass() const {
  uint64_t total = 0;
  for (const Piece& piece : pieces_) total += piece.mass;
  return log_total(total);
}

Sample HostSampler::processed_sample(const StepOutput& output, TokenId drawn, float best_edited, const Spread& spread) {
  uint32_t key_limit = truncates(output) ? 0 : UINT32_MAX;
  if (truncates(output)) {
    for (const Candidate& kept : pieces_.front().candidates) key_limit = std::max(key_limit, gap_key(kept.gap));
  }
  const Distribution distribution(output, best_edited, key_limit);
  processed_.resize(pieces_.back().first + pieces_.back().logits.size());
  spread([&](int64_t index) {
    Piece& piece = pieces_[index];
    const std::span values = std::span(processed_).subspan(piece.first, piece.edited.size());
    std::ranges::transform(piece.edited, values.begin(), [distribution](float candidate) {
      return distribution.has_logprob(candidate) ? candidate : -INFINITY;
    });
    piece.mass = total_mass(values, [distribution](float value) { return distribution.gap(value); });
  });
  return describe(output, drawn, processed_,
                  [distribution, total = log_of_mass()](float value) { return distribution.logprob(value, total); });
}

std::vector<TokenId> HostSampler::sampling_mask(const StepOutput& output, TokenId drawn) const {
  if (!(output.temperature > 0)) return {drawn};
  const float largest_gap = min_p_gap(output.min_p);
  std::vector<TokenId> tokens;
  for (const auto& [token, gap] : pieces_.front().candidates) {
    if (gap <= largest_gap) tokens.push_back(token);
  }
  return tokens;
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
