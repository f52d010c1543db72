// The sampling kernel of steps in which some output wants more: top logprobs, a rank, processed logprobs or the
// sampling mask. It draws as row_sampler.cuh does, and then goes over the row again for those outputs alone.
//
// The top k come from a list in block 0. The k-th best of the warps' maxima is a lower bound on the k-th best token,
// and all tokens that reach it go to the list. If they overflow it, the k-th best of those that got in is the next
// bound.
#include "backend/cuda/sampling/row_sampler.cuh"

namespace lockstep::cuda {
namespace {

using namespace row_sampler;

static_assert(kMaxTopLogprobs <= kMaxShortlistTopK);

struct TopList {
  int64_t report_offset;
  uint64_t first_bound;
  int count;
  uint64_t ranks[kThreads];
};

struct ReportShared : SampleShared {
  TopList list;
};

class RowReporter : RowSampler {
 public:
  __device__ RowReporter(const SampleArgs& args, RowTeam& team, ReportShared& shared, uint32_t* sets)
      : RowSampler(args, team, shared, sets), list_(shared.list) {}

  __device__ void run() {
    if (threadIdx.x == 0) {
      list_.first_bound = 0;
      list_.count = 0;
      // It crosses from the host, perhaps while the LM head still runs.
      if (has_report(output_)) list_.report_offset = __ldcv(&record().report_offset);
    }
    drawn_ = RowSampler::run();
    if (!has_report(output_)) return;
    const bool draws = output_.forced < 0;
    is_processed_ = draws && output_.processed_logprobs && drawn_.best_logit <= FLT_MAX;
    const bool keeps_mask = draws && output_.sampling_mask_words > 0;
    if (is_processed_ || keeps_mask) find_distribution();
    if (keeps_mask) write_sampling_mask();
    if (is_processed_) find_processed_logprob();
    if (output_.keep_rank) find_rank();
    if (output_.top_logprobs > 0) find_top();
  }

 private:
  __device__ TokenLogprob* report() const {
    return reinterpret_cast<TokenLogprob*>(reinterpret_cast<char*>(&record()) + list_.report_offset);
  }

  // A draw that is not greedy has found the best candidate. A greedy one has drawn it.
  __device__ void find_distribution() {
    if (truncates(output_)) key_limit_ = ~static_cast<uint32_t>(reduce(~key_limit_, Larger{}));
    if (output_.temperature > 0) return;
    uint64_t own = 0;
    for_each_candidate([&](TokenId token, float candidate) { own = Larger{}(own, ranked(candidate, token)); });
    best_candidate_ = value_of(reduce(own, Larger{}));
  }

  __device__ Distribution distribution() const { return {output_, best_candidate_, key_limit_}; }

  __device__ void write_sampling_mask() {
    const int words = ceil_div(end_ - first_, 32);
    uint32_t* mask = shared_.sampling_mask;
    for (int i = threadIdx.x; i < words; i += kThreads) mask[i] = 0;
    __syncthreads();
    for_each_candidate([&, kept = distribution()](TokenId token, float candidate) {
      if (output_.temperature > 0 ? kept.can_draw(candidate) : token == drawn_.token) {
        atomicOr(&mask[(token - first_) / 32], 1U << token % 32);
      }
    });
    __syncthreads();
    uint32_t* to = reinterpret_cast<uint32_t*>(report() + output_.top_logprobs) + first_ / 32;
    for (int i = threadIdx.x; i < words; i += kThreads) to[i] = mask[i];
  }

  // Visits the tokens that have a logprob, with the values that order them.
  template <class Visit>
  __device__ void for_each_value(Visit visit) const {
    if (!is_processed_) return for_each_logit([&](TokenId token, float logit) { visit(token, clean_logit(logit)); });
    for_each_candidate([&, kept = distribution()](TokenId token, float candidate) {
      if (kept.has_logprob(candidate)) visit(token, candidate);
    });
  }

  __device__ float logprob_of(float value) const {
    const double log_of_total = log_total(drawn_.total_mass);
    return is_processed_ ? distribution().logprob(value, log_of_total)
                         : logprob(value, drawn_.best_logit, log_of_total);
  }

  __device__ void find_processed_logprob() {
    uint64_t own_mass = 0;
    uint64_t own_drawn = 0;
    for_each_candidate([&, kept = distribution()](TokenId token, float candidate) {
      if (kept.has_logprob(candidate)) own_mass += mass(kept.gap(candidate));
      if (token == drawn_.token) own_drawn = ranked(candidate, token);
    });
    drawn_.total_mass = reduce(own_mass, Sum{});
    drawn_candidate_ = value_of(reduce(own_drawn, Larger{}));
    if (is_writer()) record().drawn.logprob = logprob_of(drawn_candidate_);
  }

  __device__ void find_rank() {
    const uint64_t own = ranked(is_processed_ ? drawn_candidate_ : clean_logit(logits_[drawn_.token]), drawn_.token);
    uint32_t ahead = 0;
    for_each_value([&](TokenId token, float value) { ahead += ranked(value, token) > own ? 1 : 0; });
    const uint64_t rank = 1 + reduce(ahead, Sum{});
    if (is_writer()) record().rank = static_cast<int32_t>(rank);
  }

  __device__ void find_top() {
    uint64_t own_best = 0;
    for_each_value([&](TokenId token, float value) { own_best = Larger{}(own_best, ranked(value, token)); });
    reduce(own_best, Larger{});
    TopList& gathered = *team_.in_block(&list_, 0);
    uint64_t bound = kth_largest_of_warps(warp_results(), output_.top_logprobs, list_.first_bound);
#pragma unroll 1
    do {
      if (own_best != 0 && own_best >= bound) {
        for_each_value([&](TokenId token, float value) {
          if (ranked(value, token) < bound) return;
          if (const int index = atomicAdd(&gathered.count, 1); index < kThreads)
            gathered.ranks[index] = ranked(value, token);
        });
      }
      team_.sync();
      bound = reduce(blockIdx.x == 0 ? sort_list() : 0, Larger{});
    } while (bound != 0);
  }

  // Writes the top logprobs. If the list has overflowed, one thread returns the next bound instead.
  __device__ uint64_t sort_list() {
    const int count = list_.count;
    __syncthreads();
    if (threadIdx.x == 0) list_.count = 0;
    if (threadIdx.x >= count) return 0;
    const uint64_t own = list_.ranks[threadIdx.x];
    int ahead = 0;
#pragma unroll 4
    for (int i = 0; i < min(count, kThreads); ++i) ahead += list_.ranks[i] > own ? 1 : 0;
    if (count > kThreads) return ahead == output_.top_logprobs - 1 ? own : 0;
    if (ahead < output_.top_logprobs) report()[ahead] = {token_of(own), logprob_of(value_of(own))};
    if (threadIdx.x == 0) record().top_count = min(count, output_.top_logprobs);
    return 0;
  }

  TopList& list_;
  Drawn drawn_;
  float drawn_candidate_ = 0;
  bool is_processed_ = false;
};

__global__ void __launch_bounds__(kThreads) sample_and_report(const __grid_constant__ SampleArgs args) {
  extern __shared__ uint32_t sets[];
  RowTeam team(args);
  RowReporter(args, team, team.memory<ReportShared>(), sets).run();
  team.leave();
}

}  // namespace

Kernel<SampleArgs> reporting_sample_kernel() { return sample_and_report; }

}  // namespace lockstep::cuda
