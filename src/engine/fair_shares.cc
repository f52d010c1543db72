#include "engine/fair_shares.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace lockstep {
namespace {

// Work is counted in prefilled tokens.
constexpr int kWorkPerReplyToken = 64;
constexpr int kShortestTurn = 32 * kWorkPerReplyToken;
constexpr int64_t kWorkPerLostToken = 4;

int64_t work_to_reach(const Sequence& sequence, int computed) {
  const int prefilled = std::min(computed, sequence.prompt_tokens());
  return prefilled + int64_t{computed - prefilled} * kWorkPerReplyToken;
}

bool in_turn(const Sequence& sequence) { return work_to_reach(sequence, sequence.memory.computed) < sequence.turn_end; }

}  // namespace

void begin_turn(Sequence& sequence, uint64_t waiting_since) {
  const int lost = std::max(0, sequence.furthest - sequence.memory.computed);
  sequence.waited_since = waiting_since;
  sequence.turn_end =
      work_to_reach(sequence, sequence.memory.computed + lost) + kShortestTurn + lost * kWorkPerLostToken;
}

std::vector<int> divide_fairly(int rows, const std::vector<int64_t>& demands) {
  std::vector<int> order(demands.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return demands[a] < demands[b]; });
  std::vector<int> shares(demands.size());
  int unserved = length(demands);
  for (const int index : order) {
    shares[index] = static_cast<int>(std::min<int64_t>(demands[index], ceil_div(rows, unserved--)));
    rows -= shares[index];
  }
  return shares;
}

FairShares::FairShares(const std::vector<SequencePtr>& running, int places, int pages, int tenants)
    : capacity_{static_cast<double>(places), static_cast<double>(pages)}, tenants_(tenants) {
  for (const SequencePtr& sequence : running) {
    Holder& holder = holders_[sequence->tenant()];
    if (!holder.oldest) holder.oldest = sequence;
    holder.youngest = sequence;
    holder.held[kPlaces] += 1;
    holder.held[kPages] += pages_charged(sequence->memory) + 1;  // Admission leaves each sequence a spare page.
  }
}

double FairShares::kept_from(const Claim& claim, const Holder& holder, Resource resource) const {
  const Sequence& oldest = *holder.oldest;
  const double for_oldest = resource == kPlaces ? 1 : length(oldest.memory.pages) + 1;
  if (holders_.contains(claim.tenant)) {
    return std::min(holder.held[resource], std::max(for_oldest, equal_share(resource)));
  }
  // Whoever was let in past the claim has no turn against it, or a crowd of small sequences could starve it.
  const bool keeps_turn = in_turn(oldest) && oldest.waited_since < claim.waiting_since;
  return keeps_turn ? std::min(holder.held[resource], for_oldest) : 0;
}

bool FairShares::can_obtain(const Claim& claim, Resource resource, double amount) const {
  if (const auto own = holders_.find(claim.tenant); own != holders_.end()) {
    amount += own->second.held[resource];
    if (amount > equal_share(resource)) return false;
  }
  for (const auto& [tenant, holder] : holders_) {
    if (tenant != claim.tenant) amount += kept_from(claim, holder, resource);
  }
  return amount <= capacity_[resource];
}

SequencePtr FairShares::victim_for(const Claim& claim) const {
  if (claim.lacks_place && !can_obtain(claim, kPlaces, 1)) return nullptr;
  if (claim.pages > 0 && !can_obtain(claim, kPages, claim.pages)) return nullptr;
  const Resource scarce = claim.pages > 0 ? kPages : kPlaces;
  // Of tenants that hold as much, the one that has run the longest gives way.
  const auto rank = [&](const Holder& holder) {
    return std::tuple(holder.oldest != holder.youngest, holder.held[scarce], ~holder.oldest->waited_since);
  };
  const Holder* chosen = nullptr;
  for (const auto& [tenant, holder] : holders_) {
    if (tenant == claim.tenant || holder.held[scarce] <= kept_from(claim, holder, scarce)) continue;
    if (chosen == nullptr || rank(holder) > rank(*chosen)) chosen = &holder;
  }
  return chosen == nullptr ? nullptr : chosen->youngest;
}

// A tenant's only sequence goes last, and of those in their turn the one that waited least goes first.
SequencePtr FairShares::victim_for_growth() const {
  const auto rank = [](const Holder& holder) {
    const bool several = holder.oldest != holder.youngest;
    const bool has_turn = !several && in_turn(*holder.oldest);
    return std::tuple(several, !has_turn, has_turn ? holder.oldest->waited_since : 0, holder.held[kPages]);
  };
  const auto before = [&](const auto& a, const auto& b) { return rank(a.second) < rank(b.second); };
  return std::max_element(holders_.begin(), holders_.end(), before)->second.youngest;
}

}  // namespace lockstep
