// Sampling and logprobs as backend/sampling/math.h defines them, with the host sampler's bits. A team of 2, 4 or 8
// blocks takes one row of logits, each block a part of the vocabulary. Probability mass is summed as integers, so
// the order does not matter. Top-k and top-p are radix selects on the gap below the best logit, 11 bits at a time, and
// the draw is the best noisy score among the tokens that they keep.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/sampling/shortlist.cuh"
#include "backend/cuda/sampling/team.cuh"

namespace lockstep::cuda::row_sampler {

using namespace sampling;

inline constexpr int kThreads = kSampleThreads;
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kDigits = 2048;

struct SampleShared {
  uint64_t gathered[2][kSampleBlocks * kWarps];
  union {
    uint2 digit_weights[kDigits];
    Shortlist shortlist;
    uint32_t sampling_mask[kMaxVocabulary / kSampleBlocks / 32];  // of the block's tokens, once the draw is over
  };
};

// The dynamic shared memory holds these sets of the block's tokens, a bit for each token.
enum TokenSet { kAllowed, kChanged, kOnlyCounted, kTokenSets };
static_assert(sample_set_bytes(32, 1) == 4 * kTokenSets);

class RowSampler {
 public:
  __device__ RowSampler(const SampleArgs& args, RowTeam& team, SampleShared& shared, uint32_t* sets)
      : args_(args),
        team_(team),
        shared_(shared),
        sets_(sets),
        set_words_(sample_block_words(args.vocabulary, gridDim.x)),
        output_(args.outputs[blockIdx.y]),
        logits_(args.logits + int64_t{blockIdx.y} * args.stride) {
    const int share = 32 * set_words_;
    first_ = min(blockIdx.x * share, args.vocabulary);
    end_ = min(first_ + share, args.vocabulary);
  }

  // All threads of the team have the same values.
  struct Drawn {
    TokenId token;
    float best_logit;
    uint64_t total_mass;
  };

  // Writes the token and its raw logprob.
  __device__ Drawn run() {
    fetch_mask();
    mark_edits();
    if (threadIdx.x == 0) shared_.shortlist.clear();
    team_.sync();
    wait_for_previous_kernel(args_.stamp);
    mark_counts();  // The first reduction is its barrier.
    const uint64_t own_best = own_best_logit();
    const uint64_t best = reduce(own_best, Larger{});
    uint64_t own_mass = 0;
    // If a logit is not finite, no logprob uses the total.
    for_each_logit([&, most = value_of(best)](TokenId, float logit) { own_mass += mass(most - logit); });
    const uint64_t total_mass = reduce(own_mass, Sum{});
    const bool plain_greedy = !(output_.temperature > 0) && !is_modified() && value_of(best) > -FLT_MAX;
    const bool as_they_are = !is_modified() && value_of(best) <= FLT_MAX;
    const TokenId token = output_.forced >= 0 ? output_.forced
                          : plain_greedy      ? token_of(best)
                                              : draw(as_they_are, own_best);

    if (is_writer()) {
      args_.drawn[blockIdx.y] = token;
      record().drawn = {token, logprob(clean_logit(logits_[token]), value_of(best), log_total(total_mass))};
    }
    if (args_.kept_logits != nullptr) {
      float* kept = args_.kept_logits + int64_t{blockIdx.y} * args_.vocabulary;
      for (int i = first_ + threadIdx.x; i < end_; i += kThreads) kept[i] = logits_[i];
    }
    return {token, value_of(best), total_mass};
  }

 protected:
  __device__ static bool is_writer() { return blockIdx.x == 0 && threadIdx.x == 0; }
  __device__ static int own_digits() { return kDigits / gridDim.x; }
  __device__ SampleRecord& record() const { return args_.samples[blockIdx.y]; }
  __device__ bool has_changes() const { return output_.edits > 0 || output_.counts >= 0; }
  __device__ bool is_modified() const { return has_changes() || output_.first_mask_word >= 0; }
  __device__ uint32_t* set(TokenSet which) const { return sets_ + which * set_words_; }
  __device__ float count_of(TokenId token) const {
    return args_.counts[int64_t{output_.counts} * args_.stride + token];
  }

  // Every thread of the team gets the result.
  template <class Combine>
  __device__ uint64_t reduce(uint64_t value, Combine combine) {
    const int lane = threadIdx.x % 32;
    const auto across_warp = [&](uint64_t x) {
#pragma unroll
      for (int bit = 1; bit < 32; bit *= 2) x = combine(x, __shfl_xor_sync(kFullWarp, x, bit));
      return x;
    };
    uint64_t* gathered = shared_.gathered[reductions_++ % 2];
    value = across_warp(value);
    if (lane < gridDim.x) team_.in_block(gathered, lane)[blockIdx.x * kWarps + threadIdx.x / 32] = value;
    team_.sync();
    value = 0;
#pragma unroll
    for (int block = 0; block < kSampleBlocks; ++block) {
      if (block < gridDim.x) value = combine(value, gathered[block * kWarps + lane]);
    }
    return across_warp(value);
  }

  // What each warp of the team gave to the latest reduction.
  __device__ const uint64_t* warp_results() const { return shared_.gathered[(reductions_ - 1) % 2]; }

  // A thread's tokens come in ascending order.
  template <class Visit>
  __device__ void for_each_logit(Visit visit) const {
    constexpr int kBatch = 4;
    const int end_of_fours = end_ - (end_ - first_) % 4;
#pragma unroll 1
    for (int first = first_ + 4 * threadIdx.x; first < end_of_fours; first += 4 * kThreads * kBatch) {
      float4 fours[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + 4 * kThreads * b < end_of_fours) fours[b] = load_four(logits_ + first + 4 * kThreads * b);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + 4 * kThreads * b >= end_of_fours) break;
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(first + 4 * kThreads * b + i, (&fours[b].x)[i]);
      }
    }
    if (const TokenId token = end_of_fours + threadIdx.x; token < end_) visit(token, logits_[token]);
  }

  template <class Visit>
  __device__ void for_each_edit(Visit visit) const {
    const auto* edits = reinterpret_cast<const LogitEdit*>(args_.pool + output_.first_edit);
    for (int i = threadIdx.x; i < output_.edits; i += kThreads) {
      if (edits[i].token >= first_ && edits[i].token < end_) visit(edits[i]);
    }
  }

  // Each word crosses from the host once, and perhaps while the LM head still runs.
  __device__ void fetch_mask() {
    if (output_.first_mask_word < 0) return;
    const uint32_t* words = args_.masks + output_.first_mask_word + first_ / 32;
    for (int i = threadIdx.x; i < ceil_div(end_ - first_, 32); i += kThreads) set(kAllowed)[i] = __ldcv(words + i);
  }

  __device__ void mark_edits() {
    if (!has_changes()) return;
    for (int i = threadIdx.x; i < ceil_div(end_ - first_, 32); i += kThreads) set(kChanged)[i] = 0;
    __syncthreads();
    for_each_edit(
        [&](const LogitEdit& edit) { atomicOr(&set(kChanged)[(edit.token - first_) / 32], 1U << edit.token % 32); });
  }

  // The only pass over all the counts. A warp makes one word of each set at a time.
  __device__ void mark_counts() {
    if (output_.counts < 0) return;
    constexpr int kBatch = 8;
    const int words = ceil_div(end_ - first_, 32);
#pragma unroll 1
    for (int first_word = threadIdx.x / 32; first_word < words; first_word += kWarps * kBatch) {
      float counts[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const TokenId token = first_ + 32 * (first_word + kWarps * b) + threadIdx.x % 32;
        counts[b] = token < end_ ? count_of(token) : 0;
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int word = first_word + kWarps * b;
        const uint32_t counted = __ballot_sync(kFullWarp, counts[b] != 0);
        if (threadIdx.x % 32 != 0 || word >= words) continue;
        set(kOnlyCounted)[word] = counted & ~set(kChanged)[word];
        set(kChanged)[word] |= counted;
      }
    }
  }

  // Visits each token of this block once, with its count, edit and mask applied.
  template <class Visit>
  __device__ void for_each_candidate(Visit visit) const {
    const auto is_in = [&](TokenSet which, TokenId token) { return mask_allows(set(which), token - first_); };
    const auto masked = [&](TokenId token, float logit) {
      visit(token, candidate_logit(logit, output_.first_mask_word < 0 || is_in(kAllowed, token)));
    };
    for_each_logit([&](TokenId token, float logit) {
      if (!has_changes() || !is_in(kChanged, token)) masked(token, logit);
    });
    for_each_edit([&](const LogitEdit& edit) {
      masked(edit.token, apply_edit(logits_[edit.token], output_.counts < 0 ? 0 : count_of(edit.token), edit, output_));
    });
    if (output_.counts < 0) return;
#pragma unroll 1
    for (TokenId token = first_ + threadIdx.x; token < end_; token += kThreads) {
      if (is_in(kOnlyCounted, token)) masked(token, apply_edit(logits_[token], count_of(token), {}, output_));
    }
  }

  // Visits the tokens that can still be drawn.
  template <class Visit>
  __device__ void for_each_kept(Visit visit) const {
    for_each_candidate([&](TokenId token, float candidate) {
      const float gap = tempered_gap(best_candidate_, candidate, inverse_temperature_);
      if (gap < kMaxGap && gap_key(gap) <= key_limit_) visit(token, gap);
    });
  }

  __device__ uint64_t own_best_logit() const {
    float best = -INFINITY;
    TokenId best_token = 0;
    for_each_logit([&](TokenId token, float logit) {
      best_token = clean_logit(logit) > best ? token : best_token;
      best = fmaxf(best, clean_logit(logit));
    });
    return best > -INFINITY ? ranked(best, best_token) : 0;
  }

  // Where the block adds up its digits' weights. Without clusters, the team's memory is too slow for that.
  __device__ uint2* own_weights() const {
    if constexpr (kIsAmpere) {
      __shared__ uint2 weights[kDigits];
      return weights;
    }
    return shared_.digit_weights;
  }

  // Shared memory adds only 32 bits natively, so the carry is passed on by hand.
  __device__ void add_weight(int digit, uint64_t weight) {
    uint2& sum = own_weights()[digit];
    const auto low = static_cast<uint32_t>(weight);
    const uint32_t high = (weight >> 32) + (atomicAdd(&sum.x, low) + low < low ? 1 : 0);
    if (high != 0) atomicAdd(&sum.y, high);
  }

  // For a thread with a digit of its own: that digit's weight, and the weight of all digits before it.
  __device__ ulonglong2 scan_digits(uint64_t& total) {
    if constexpr (kIsAmpere) {
      __syncthreads();
      for (int i = threadIdx.x; i < kDigits; i += kThreads) shared_.digit_weights[i] = own_weights()[i];
    }
    team_.sync();
    uint64_t weight = 0;
    if (threadIdx.x < own_digits()) {
      for (int block = 0; block < gridDim.x; ++block) {
        const uint2 sum = team_.in_block(shared_.digit_weights, block)[blockIdx.x * own_digits() + threadIdx.x];
        weight += uint64_t{sum.y} << 32 | sum.x;
      }
    }
    uint64_t before = weight;
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint64_t earlier = __shfl_up_sync(kFullWarp, before, distance);
      if (threadIdx.x % 32 >= distance) before += earlier;
    }
    // The reduction leaves every warp's sum behind, in the order of the digits.
    const uint64_t* warp_sums = shared_.gathered[reductions_ % 2];
    total = reduce(weight, Sum{});
    uint64_t earlier_warps = 0;
    for (int i = threadIdx.x % 32; i < blockIdx.x * kWarps + threadIdx.x / 32; i += 32) earlier_warps += warp_sums[i];
    for (int bit = 1; bit < 32; bit *= 2) earlier_warps += __shfl_xor_sync(kFullWarp, earlier_warps, bit);
    return {weight, before - weight + earlier_warps};
  }

  // Lowers the limit to the smallest key at which the kept tokens' count, or mass, reaches its target.
  __device__ void cut(bool by_mass) {
    uint32_t prefix = 0;
    uint64_t target = 0;
#pragma unroll 1
    for (int shift = 22; shift >= 0; shift -= 11) {
      for (int i = threadIdx.x; i < kDigits; i += kThreads) own_weights()[i] = {};
      __syncthreads();
      for_each_kept([&](TokenId, float gap) {
        const uint32_t digits = gap_key(gap) >> shift;
        if (digits / kDigits == prefix) add_weight(digits % kDigits, by_mass ? mass(gap) : 1);
      });
      uint64_t total;
      const auto [weight, before] = scan_digits(total);
      if (shift == 22) target = by_mass ? top_p_target(output_.top_p, total) : min(total, uint64_t(output_.top_k));
      const bool reaches = before < target && target <= before + weight;
      // The rest of the target needs up to 60 bits, so it and the digit take a reduction each.
      prefix = prefix * kDigits + reduce(reaches ? blockIdx.x * own_digits() + threadIdx.x : 0, Larger{});
      if (shift > 0) target = reduce(reaches ? target - before : 0, Larger{});
    }
    key_limit_ = prefix;
  }

  __device__ uint64_t scored(TokenId token, float gap) const {
    return ranked(score(noise_stream(output_.seed, output_.choice, output_.position), token, gap), token);
  }

  // Follows the reduction of each thread's `own_best`. Returns 0 if too many tokens tie for the shortlist.
  __device__ uint64_t draw_from_shortlist(uint64_t own_best) {
    const auto key_of = [&](uint64_t rank) {
      return gap_key(tempered_gap(best_candidate_, value_of(rank), inverse_temperature_));
    };
    Shortlist& list = shared_.shortlist;
    const uint64_t bound = kth_largest_of_warps(warp_results(), output_.top_k, list.bound);
    if (bound != 0) key_limit_ = key_of(bound);
    if (own_best != 0 && key_of(own_best) <= key_limit_) {
      for_each_kept([&](TokenId token, float gap) { team_.in_block(&list, 0)->add({token, gap}); });
    }
    team_.sync();
    uint64_t own = 0;
    if (blockIdx.x == 0 && list.count <= Shortlist::kCapacity) {
      key_limit_ = list.key_limit(output_.top_k, output_.top_p);
      if (threadIdx.x < list.count) {
        const auto [token, gap] = list.entries[threadIdx.x];
        if (gap_key(gap) <= key_limit_ && gap <= min_p_gap(output_.min_p)) own = scored(token, gap);
      }
    }
    return reduce(own, Larger{});
  }

  // Finite logits without edits or a mask are the candidates `as_they_are`, so this thread's best is known.
  __device__ TokenId draw(bool as_they_are, uint64_t own_best) {
    uint64_t own = as_they_are ? own_best : 0;
    if (!as_they_are) {
      for_each_candidate([&](TokenId token, float candidate) { own = Larger{}(own, ranked(candidate, token)); });
    }
    const uint64_t best = reduce(own, Larger{});
    if (!(output_.temperature > 0)) return token_of(best);
    best_candidate_ = value_of(best);
    inverse_temperature_ = 1.0F / output_.temperature;
    if (output_.top_k > 0 && output_.top_k <= min(kMaxShortlistTopK, team_warps())) {
      if (const uint64_t drawn = draw_from_shortlist(own); drawn != 0) return token_of(drawn);
    }
#pragma unroll 1
    for (int by_mass = 0; by_mass < 2; ++by_mass) {
      if (by_mass != 0 ? output_.top_p < 1 : output_.top_k > 0) cut(by_mass != 0);
    }
    return token_of(best_score(as_they_are));
  }

  // Scores are costly, so a thread scores only its token with the highest ceiling. It goes back to the others only if
  // one of their ceilings reaches the best score of the team.
  __device__ uint64_t best_score(bool as_they_are) {
    const uint64_t stream = noise_stream(output_.seed, output_.choice, output_.position);
    const float largest_gap = fminf(min_p_gap(output_.min_p), nextafterf(kMaxGap, 0));
    const auto ceiling_of = [&](TokenId token, float gap) {
      return gumbel_ceiling(noise_bits(stream, token)) - (gap <= largest_gap ? gap : INFINITY);
    };
    float highest = -INFINITY;
    float second = -INFINITY;
    Shortlist::Entry favourite{};
    const auto consider = [&](TokenId token, float gap) {
      const float ceiling = ceiling_of(token, gap);
      if (ceiling > highest) favourite = {token, gap};
      second = fmaxf(second, fminf(highest, ceiling));
      highest = fmaxf(highest, ceiling);
    };
    // Many rows are bound by instructions, and the usual ones need no test of a token's edit, mask or key.
    if (as_they_are && key_limit_ == UINT32_MAX) {
      for_each_logit([&](TokenId token, float logit) {
        consider(token, tempered_gap(best_candidate_, logit, inverse_temperature_));
      });
    } else {
      for_each_kept(consider);
    }
    uint64_t own = highest > -INFINITY ? scored(favourite.token, favourite.gap) : 0;
    const float to_beat = value_of(reduce(own, Larger{}));
    if (second >= to_beat) {
      for_each_kept([&](TokenId token, float gap) {
        if (ceiling_of(token, gap) >= to_beat) own = Larger{}(own, scored(token, gap));
      });
    }
    return reduce(own, Larger{});
  }

  __device__ __noinline__ static float score(uint64_t stream, TokenId token, float gap) {
    return draw_score(stream, token, gap);
  }

  const SampleArgs& args_;
  RowTeam& team_;
  SampleShared& shared_;
  uint32_t* const sets_;
  const int set_words_;
  const StepOutput output_;
  const float* const logits_;
  int first_;
  int end_;
  int reductions_ = 0;
  float best_candidate_ = 0;
  float inverse_temperature_ = 0;
  uint32_t key_limit_ = UINT32_MAX;  // after a draw from the shortlist, only block 0 has the final one
};

}  // namespace lockstep::cuda::row_sampler
