// Reads the indexer's choice out of the output, and judges it pool by pool.
// Each pool's latents light two columns: one for its group and one for its place there. Head h attends to group h
// alone, so its output lights the places that were chosen. Near ties may fall either way, and nothing else may.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "check/mla/mla.h"

namespace lockstep::check {
namespace {

constexpr int kLatentSize = 512;
constexpr int kGroupPools = 448;
constexpr int kPoolTokens = 4;
constexpr int kJudgedRows = 40;

struct ChoiceCase {
  int index_heads = 0;
  int chosen = 0;
  int step_rows = 0;
  int steps = 0;

  int length() const { return step_rows * steps; }
  LatentShape shape() const {
    return {.heads = ceil_div(length(), kGroupPools * kPoolTokens),
            .latent_size = kLatentSize,
            .key_size = 8,
            .value_size = 8,
            .indexer = {index_heads, 128, kPoolTokens, chosen}};
  }
};

// Half of the pools repeat an earlier one. Some tokens weigh no head up, so that their best scores are 0 or -0.
Table make_keys(Random& random, const LatentShape& shape, int length) {
  const IndexerShape& indexer = shape.indexer;
  Table keys(length, shape.key_width());
  int original = 0;
  for (int token = 0; token < length; ++token) {
    const int pool = token / kPoolTokens;
    const std::span<float> row = keys.row(token);
    row[pool % kGroupPools] = row[kGroupPools + pool / kGroupPools] = 1;
    std::ranges::copy(random.normal_table(1, indexer.key_width()).values, row.begin() + kLatentSize);
    if (token % kPoolTokens == 0) original = random.below(2) == 0 ? pool : random.below(pool + 1);
    if (original != pool) {
      const auto repeated = keys.row(original * kPoolTokens + token % kPoolTokens).subspan(kLatentSize);
      std::copy_n(repeated.begin(), 2 * indexer.head_size, row.begin() + kLatentSize);
    }
    const int kind = random.below(10);
    if (kind > 2) continue;
    for (float& weight : row.last(indexer.heads)) weight = kind == 0 ? weight * 0 : -std::abs(weight);
  }
  return keys;
}

std::vector<bool> lit_pools(std::span<const float> output) {
  std::vector<bool> is_lit;
  for (size_t first = 0; first < output.size(); first += kLatentSize) {
    const bool has_group = output[first + kGroupPools + first / kLatentSize] > 1;
    for (const float value : output.subspan(first, kGroupPools)) is_lit.push_back(has_group && value > 1e-5F);
  }
  return is_lit;
}

// Empty if the choice is right.
std::string find_fault(const std::vector<bool>& is_lit, std::span<const oracle::PoolScore> scores, int chosen,
                       bool has_tail) {
  const auto pools = static_cast<int>(scores.size());
  const auto complete = std::count(is_lit.begin(), is_lit.begin() + pools, true);
  if (complete != std::min(chosen, pools)) return fmt::format("{} of {} pools were read", complete, pools);
  if (has_tail && !is_lit[pools]) return "the tokens after the last pool were not read";
  if (std::count(is_lit.begin() + pools, is_lit.end(), true) > (has_tail ? 1 : 0)) return "a later pool was read";
  double worst_chosen = INFINITY;
  double best_other = -INFINITY;
  std::set<double> passed_over;
  for (int pool = 0; pool < pools; ++pool) {
    const auto [value, doubt] = scores[pool];
    // Other equal values come from equal pools, which round alike.
    const bool ties_exactly = value != 0 || doubt == 0;
    if (is_lit[pool]) {
      worst_chosen = std::min(worst_chosen, value + doubt);
      if (ties_exactly && passed_over.contains(value)) return fmt::format("a tie went to the later pool, {}", pool);
    } else {
      best_other = std::max(best_other, value - doubt);
      if (ties_exactly) passed_over.insert(value);
    }
  }
  if (best_other <= worst_chosen) return {};
  return fmt::format("a score of at most {:.5g} beat one of at least {:.5g}", worst_chosen, best_other);
}

void check_choice(Tester& tester, const ChoiceCase& setup) {
  const LatentShape shape = setup.shape();
  const int rows = setup.step_rows;
  const TestLatent layer(tester.backend, tester.random, shape, 0);
  const Table all_keys = make_keys(tester.random, shape, setup.length());
  const oracle::Indexer indexer(all_keys, layer.host);
  // Every step brings the same queries.
  const Table query_table = tester.random.normal_table(rows, shape.query_width());
  Table absorbed_table(rows, shape.absorbed_width());
  for (int row = 0; row < rows; ++row) {
    for (int head = 0; head < shape.heads; ++head) absorbed_table.row(row)[head * kLatentSize + kGroupPools + head] = 4;
  }
  const auto queries = tester.rows_from(RowsKind::kActivation, query_table);
  const auto absorbed = tester.rows_from(RowsKind::kActivation, absorbed_table);
  const auto keys = tester.backend.make_rows(RowsKind::kActivation, rows, shape.key_width());
  const auto out = tester.backend.make_rows(RowsKind::kActivation, rows, shape.absorbed_width());
  Step step = plain_step(rows);
  const int pages = ceil_div(setup.length(), kPageTokens);
  step.pages = tester.random.permutation(pages);
  const auto cache = tester.backend.make_cache({.latent_layers = {shape}}, {.pages = pages});

  for (int number = 0; number < setup.steps; ++number) {
    const int first = step.sequences[0].position = number * rows;
    const auto own_keys = std::span(all_keys.values).subspan(static_cast<size_t>(first) * keys->width);
    tester.backend.write_rows(own_keys.first(static_cast<size_t>(rows) * keys->width), *keys);
    tester.run(step,
               [&](Operations& ops) { ops.attend_latent(*queries, *absorbed, *keys, layer.weights, *cache, *out); });
    if ((setup.steps - 1 - number) % ceil_div(setup.steps, 3) != 0) continue;
    const Table output = tester.read(*out, rows);
    for (int row = rows - 1; row >= 0; row -= rows / kJudgedRows | 1) {
      const int position = first + row;
      const auto scores = indexer.score(indexer.match(query_table.row(row), position), all_keys.row(position),
                                        tester.precision.attention_16_bit);
      const std::string fault =
          find_fault(lit_pools(output.row(row)), scores, setup.chosen, (position + 1) % kPoolTokens != 0);
      if (!fault.empty()) return tester.report("reference", fmt::format("at position {}, {}", position, fault));
    }
  }
}

}  // namespace

void add_indexer_cases(Cases& cases, bool is_full) {
  std::vector<ChoiceCase> setups = {{2, 8, 301, 3}, {8, 40, 230, 3}};
  // The last has more scores in a step than a GPU holds at once.
  if (is_full) setups.insert(setups.end(), {{32, 512, 1000, 5}, {3, 64, 2001, 27}});
  for (const ChoiceCase& setup : setups) {
    cases.push_back({fmt::format("latent choice index{} top{} T={}", setup.index_heads, setup.chosen, setup.length()),
                     [=](Tester& tester) { check_choice(tester, setup); }});
  }
}

}  // namespace lockstep::check
