#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/sampling/host_sampler.h"
#include "backend/sampling/math.h"
#include "base/parallel.h"
#include "check/harness/tester.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

struct Setting {
  const char* name;
  StepOutput output;
  int edits = 0;
  int one_allowed_in = 0;  // when not 0, a mask allows about one token in this many
  int counted = 0;         // tokens with a count, besides the likeliest and some of the edited ones
};

const std::vector<Setting>& settings() {
  static const std::vector<Setting> list = {
      {"greedy", {}},
      {"greedy, top logprobs", {.top_logprobs = kMaxTopLogprobs}},
      {"forced", {.forced = 299, .top_logprobs = 1}},
      {"temperature", {.temperature = 1}},
      {"cold", {.temperature = 0.01F, .top_logprobs = 5}},
      {"hot", {.temperature = 2}},
      {"top_k 1", {.temperature = 1, .top_k = 1}},
      {"top_k 20", {.temperature = 1.5F, .top_k = 20}},
      {"top_k 5000", {.temperature = 4, .top_k = 5000}},
      {"top_p 0.9", {.temperature = 1, .top_p = 0.9F}},
      {"top_p 0.05", {.temperature = 2, .top_p = 0.05F}},
      {"min_p", {.temperature = 1.5F, .min_p = 0.1F}},
      {"all filters", {.temperature = 0.7F, .top_k = 40, .top_p = 0.8F, .min_p = 0.02F, .top_logprobs = 3}},
      {"greedy, edits", {.repetition_penalty = 1.3F}, 100},
      {"edits", {.temperature = 1, .top_k = 50, .repetition_penalty = 0.8F, .top_logprobs = 2}, 3000},
      {"greedy, mask", {}, 0, 2},
      {"sparse mask", {.temperature = 1, .top_k = 20, .top_p = 0.95F}, 0, 20000},
      {"edits and mask", {.temperature = 1, .top_p = 0.9F, .repetition_penalty = 1.1F, .top_logprobs = 20}, 40, 3},
      {"greedy, counts", {.repetition_penalty = 1.3F, .frequency_penalty = 0.7F, .presence_penalty = 0.1F}, 0, 0, 50},
      {"rewarded counts", {.temperature = 1, .top_k = 20, .frequency_penalty = -1.1F}, 0, 0, 30000},
      {"counts, edits and mask",
       {.temperature = 1, .top_p = 0.9F, .repetition_penalty = 0.7F, .presence_penalty = -3.3F},
       200,
       2,
       500},
      {"forced, rank", {.forced = 7, .top_logprobs = 100, .processed_logprobs = true, .keep_rank = true}},
      {"hot, rank and sampling mask", {.temperature = 3, .keep_rank = true, .sampling_mask_words = 1}},
      {"processed, greedy",
       {.top_logprobs = 4, .processed_logprobs = true, .keep_rank = true, .sampling_mask_words = 1}},
      {"processed", {.temperature = 0.7F, .processed_logprobs = true}},
      {"processed top_k",
       {.temperature = 1.5F,
        .top_k = 20,
        .top_logprobs = 50,
        .processed_logprobs = true,
        .keep_rank = true,
        .sampling_mask_words = 1}},
      {"processed top_p",
       {.temperature = 1,
        .top_p = 0.9F,
        .top_logprobs = kMaxTopLogprobs,
        .processed_logprobs = true,
        .sampling_mask_words = 1}},
      {"processed, all filters",
       {.temperature = 0.9F,
        .top_k = 300,
        .top_p = 0.95F,
        .min_p = 0.01F,
        .processed_logprobs = true,
        .keep_rank = true,
        .sampling_mask_words = 1}},
      {"processed, sparse mask", {.temperature = 1, .top_logprobs = 20, .processed_logprobs = true}, 0, 20000},
      {"processed, greedy, counts, edits and mask",
       {.repetition_penalty = 1.3F, .top_logprobs = 3, .processed_logprobs = true, .keep_rank = true},
       200,
       2,
       500},
      {"processed, counts, edits and mask",
       {.temperature = 1,
        .top_k = 40,
        .top_p = 0.9F,
        .presence_penalty = -3.3F,
        .top_logprobs = 9,
        .processed_logprobs = true,
        .keep_rank = true,
        .sampling_mask_words = 1},
       200,
       2,
       500},
  };
  return list;
}

constexpr std::array kDistributions = {"spread", "peaked", "tied", "flat", "adjacent", "falling"};

void fill_logits(Random& random, std::string_view distribution, std::span<float> logits) {
  for (float& logit : logits) logit = distribution == "flat" ? -1.5F : 3 * random.normal();
  if (distribution == "tied") {
    for (float& logit : logits) logit = std::round(logit);
  }
  if (distribution == "adjacent") {
    // One thread of the GPU holds all four.
    for (float& logit : logits.subspan(40, 4)) logit = random.uniform(29, 31);
  }
  if (distribution == "falling") {
    // As in real vocabularies, the likely tokens come first. They overflow the GPU's lists.
    for (size_t token = 0; token < logits.size(); ++token) logits[token] -= 4 * std::log1p(static_cast<float>(token));
  }
  if (distribution == "peaked") {
    for (int i = 0; i < 8; ++i) logits[random.below(static_cast<int>(logits.size()))] = random.uniform(22, 25);
    logits.back() = 24;
  }
}

void add_edits(Random& random, int count, std::span<const float> logits, Step& step) {
  const int vocabulary = static_cast<int>(logits.size());
  std::vector<int> tokens = random.indices(count, vocabulary);
  tokens.push_back(static_cast<int>(std::max_element(logits.begin(), logits.end()) - logits.begin()));
  std::sort(tokens.begin(), tokens.end());
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  step.outputs.back().first_edit = static_cast<int>(step.edits.size());
  step.outputs.back().edits = static_cast<int>(tokens.size());
  for (const int token : tokens) step.edits.push_back({token, random.below(3), random.uniform(-8, 8)});
}

void add_mask(Random& random, int one_allowed_in, int vocabulary, Step& step) {
  const size_t first = step.masks.size();
  step.outputs.back().first_mask_word = static_cast<int>(first);
  step.masks.resize(first + ceil_div(vocabulary, 32));
  for (const int token : random.indices(1 + vocabulary / one_allowed_in, vocabulary)) {
    step.masks[first + token / 32] |= 1U << (token % 32);
  }
}

void add_counts(Random& random, int count, std::span<const float> logits, Step& step, Table& counts) {
  std::vector<int> tokens = random.indices(count, counts.width);
  tokens.push_back(static_cast<int>(std::ranges::max_element(logits) - logits.begin()));
  for (const LogitEdit& edit : std::span(step.edits).last(step.outputs.back().edits / 2)) tokens.push_back(edit.token);
  std::vector<float> row(counts.width);
  for (const int token : tokens) row[token] = sampling::kPromptCount * static_cast<float>(1 + random.below(9));
  step.outputs.back().counts = counts.rows();
  counts.append(row);
}

// Every setting on every kind of logits.
struct Draws {
  Draws(Tester& tester, int vocabulary)
      : logits(static_cast<int>(settings().size() * kDistributions.size()), vocabulary),
        step(plain_step(logits.rows())) {
    Random& random = tester.random;
    Table counted(0, vocabulary);
    for (const char* distribution : kDistributions) {
      for (const Setting& setting : settings()) {
        StepOutput output = setting.output;
        output.row = static_cast<int>(step.outputs.size());
        output.sampling_mask_words *= ceil_div(vocabulary, 32);
        output.seed = random.bits();
        output.choice = random.below(4);
        output.position = random.below(100000);
        step.outputs.push_back(output);
        names.push_back(fmt::format("{}, {} logits", setting.name, distribution));
        fill_logits(random, distribution, logits.row(output.row));
        if (setting.edits > 0) add_edits(random, setting.edits, logits.row(output.row), step);
        if (setting.one_allowed_in > 0) add_mask(random, setting.one_allowed_in, vocabulary, step);
        if (setting.counted > 0) add_counts(random, setting.counted, logits.row(output.row), step, counted);
      }
    }
    counts = tester.rows_from(RowsKind::kFloat, counted);
    expected.resize(step.outputs.size());
    parallel_for(logits.rows(), [&](int64_t i) {
      const int place = step.outputs[i].counts;
      expected[i] = HostSampler().sample(step.outputs[i], step, logits.row(i),
                                         place < 0 ? std::span<float>() : counted.row(place));
    });
  }

  Table logits;
  Step step;
  std::unique_ptr<Rows> counts;
  std::vector<std::string> names;
  std::vector<Sample> expected;
};

// Token, logprob and rank of the draw, then each top entry, padded. A float holds any token id exactly.
std::vector<float> flatten(const Sample& sample) {
  std::vector<float> values = {static_cast<float>(sample.drawn.token), sample.drawn.logprob,
                               static_cast<float>(sample.rank)};
  for (const TokenLogprob& entry : sample.top) {
    values.insert(values.end(), {static_cast<float>(entry.token), entry.logprob});
  }
  values.resize(3 + 2 * kMaxTopLogprobs, -1);
  return values;
}

// Samples outputs [first, first + count) of `draws` as one step, in up to two calls that part at `split`.
StepResult launch(Tester& tester, const Draws& draws, int first, int count, int split) {
  Step step = plain_step(count);
  step.edits = draws.step.edits;
  step.masks = draws.step.masks;
  step.keep_logits = split < count;
  std::array<std::vector<int>, 2> picks;
  for (int i = 0; i < count; ++i) {
    step.outputs.push_back(draws.step.outputs[first + i]);
    step.outputs.back().row = i;
    picks[i < split ? 0 : 1].push_back(first + i);
  }
  const auto head = tester.rows_from(RowsKind::kFloat, draws.logits.gather(picks[0]));
  const auto tail = split < count ? tester.rows_from(RowsKind::kFloat, draws.logits.gather(picks[1])) : nullptr;
  return tester.run(step, [&](Operations& ops) {
    ops.sample(*head, draws.counts.get(), 0);
    if (tail != nullptr) ops.sample(*tail, draws.counts.get(), split);
  });
}

void expect_host_samples(Tester& tester, const Draws& draws, int first, const StepResult& result) {
  for (int i = 0; i < std::ssize(result.samples); ++i) {
    if (result.samples[i].sampling_mask != draws.expected[first + i].sampling_mask) {
      tester.report(draws.names[first + i], "the sampling mask is not the host sampler's");
    }
    BitComparison comparison;
    comparison.add(i, flatten(result.samples[i]), flatten(draws.expected[first + i]));
    tester.expect(fmt::format("host sampler, m={}, {} (columns: token, logprob, rank, then the top ones)",
                              result.samples.size(), draws.names[first + i]),
                  comparison);
  }
}

void expect_logprobs(Tester& tester, const Draws& draws, const StepResult& result) {
  Table got(draws.logits.rows(), 1);
  Table expected = got;
  parallel_for(got.rows(), [&](int64_t i) {
    if (draws.step.outputs[i].processed_logprobs) return;
    const std::span<const float> logits = draws.logits.row(static_cast<int>(i));
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    const TokenLogprob& drawn = result.samples.at(i).drawn;
    // Less 1, so that the limit is absolute for a logprob near 0.
    got.values[i] = drawn.logprob - 1;
    expected.values[i] = static_cast<float>(logits[drawn.token % logits.size()] - std::log(total) - 1);
  });
  tester.expect_close("reference, logprob - 1", got, expected, 1e-5);
}

void check_sampling(Tester& tester, int vocabulary) {
  Draws draws(tester, vocabulary);
  const int count = draws.logits.rows();
  const StepResult all = launch(tester, draws, 0, count, 50);
  expect_host_samples(tester, draws, 0, all);
  expect_logprobs(tester, draws, all);
  if (!same_bits(all.logits, draws.logits.values)) tester.report("keep_logits", "the logits came back changed");
  for (int first = 0; first < count; first += 5) {
    const int rows = std::min(std::array{1, 5, 2, 1}.at(first % 4), count - first);
    expect_host_samples(tester, draws, first, launch(tester, draws, first, rows, rows));
  }

  // A step in which no output asks for more than its token may take another kernel.
  for (int i = 0; i < count; ++i) {
    StepOutput& output = draws.step.outputs[i];
    if (output.processed_logprobs)
      draws.expected[i] = HostSampler().sample({.forced = draws.expected[i].drawn.token}, {}, draws.logits.row(i));
    draws.expected[i] = {.drawn = draws.expected[i].drawn};
    output.top_logprobs = output.sampling_mask_words = 0;
    output.processed_logprobs = output.keep_rank = false;
  }
  // A GPU gives each row fewer blocks as the rows grow in number.
  for (const int most_rows : {count, 24, 12}) {
    for (int first = 0; first < count; first += most_rows) {
      const int rows = std::min(most_rows, count - first);
      expect_host_samples(tester, draws, first, launch(tester, draws, first, rows, rows));
    }
  }

  const int winner = (draws.expected[0].drawn.token + vocabulary / 2) % vocabulary;
  draws.logits.row(0)[winner] = 100;
  if (launch(tester, draws, 0, 1, 1).samples.at(0).drawn.token != winner) {
    tester.report("can fail", "a raised logit was not drawn");
  }
}

// Each row but the first has one logit that is not finite.
void check_broken_logits(Tester& tester) {
  constexpr int kVocabulary = 4099;
  constexpr std::array kBroken = {NAN, INFINITY, -INFINITY};
  Draws draws(tester, kVocabulary);
  const int count = draws.logits.rows();
  for (int row = 1; row < count; ++row) draws.logits.row(row)[tester.random.below(kVocabulary)] = kBroken.at(row % 3);
  const StepResult result = launch(tester, draws, 0, count, count);
  expect_host_samples(tester, draws, 0, {.samples = {result.samples.at(0)}});
  for (int row = 1; row < count; ++row) {
    const auto [token, logprob] = result.samples.at(row).drawn;
    if (std::isnan(logprob) && token >= 0 && token < kVocabulary) continue;
    tester.report(draws.names[row], fmt::format("a broken row gave token {} with the logprob {}", token, logprob));
  }
}

// The second step is launched before the host has seen what the first one drew.
void check_drawn_tokens(Tester& tester) {
  constexpr int kVocabulary = 1000;
  const Draws draws(tester, kVocabulary);
  const Weights embeddings(weight_format("BF16"), kVocabulary, 128, tester.random);
  const auto table = tester.backend.make_matrix({{embeddings.view}});
  const auto logits = tester.rows_from(RowsKind::kFloat, draws.logits);
  const auto residual = tester.backend.make_rows(RowsKind::kFloat, 100, embeddings.view.cols);
  for (const int count : {1, 9, 100}) {
    Step step = plain_step(count);
    std::vector<int> tokens = tester.random.indices(count, kVocabulary);
    for (int i = 0; i < count; ++i) {
      const int output = tester.random.below(draws.logits.rows());
      step.tokens[i] = i % 3 == 2 ? tokens[i] : drawn_token(output);
      if (step.tokens[i] < 0) tokens[i] = draws.expected[output].drawn.token;
    }
    tester.backend.launch(draws.step, 0, [&](Operations& ops) { ops.sample(*logits, draws.counts.get(), 0); });
    tester.backend.launch(step, 0, [&](Operations& ops) { ops.embed(*table, *residual); });
    expect_host_samples(tester, draws, 0, tester.backend.collect());
    tester.backend.collect();
    tester.expect_same(fmt::format("embeddings of drawn tokens, m={}", count), tester.read(*residual, count),
                       dequantize(embeddings.view).gather(tokens));
  }
}

// Places are restarted and added to in turn, with known tokens and with ones that the step in front draws.
void check_count_tokens(Tester& tester, int vocabulary) {
  constexpr int kPlaces = 70;
  Random& random = tester.random;
  const auto counts = tester.backend.make_rows(RowsKind::kFloat, kPlaces, vocabulary);
  const auto logits = tester.random_rows(RowsKind::kFloat, 1, vocabulary);
  Table expected(kPlaces, vocabulary);
  for (const int updates : {kPlaces, 1, 0, 9, kPlaces - 1}) {
    Step drawing = plain_step(1);
    drawing.outputs = {{.temperature = 1, .seed = random.bits()}};
    const TokenId drawn =
        tester.run(drawing, [&](Operations& ops) { ops.sample(*logits, nullptr, 0); }).samples.at(0).drawn.token;
    Step step = plain_step(1);
    const std::vector<int> places = random.permutation(kPlaces);
    for (const int place : std::span(places).first(updates)) {
      const bool restarts = updates == kPlaces || random.below(3) == 0;
      std::vector<int> prompt = random.indices(restarts ? random.below(2000) : 0, vocabulary);
      if (restarts) prompt.push_back(vocabulary - 1);
      // Few tokens, so that they repeat.
      std::vector<int> reply = random.indices(random.below(2) == 0 ? 1 : 1500, 100);
      reply.push_back(random.below(2) == 0 ? drawn_token(0) : vocabulary - 1);
      step.count_updates.push_back({place, restarts ? 1 : 0, static_cast<int>(step.counted_tokens.size()),
                                    static_cast<int>(prompt.size()), static_cast<int>(reply.size())});
      step.counted_tokens.insert(step.counted_tokens.end(), prompt.begin(), prompt.end());
      step.counted_tokens.insert(step.counted_tokens.end(), reply.begin(), reply.end());
      const std::span row = expected.row(place);
      if (restarts) std::ranges::fill(row, 0.0F);
      for (const int token : prompt) row[token] = sampling::kPromptCount;
      for (const int token : reply) ++row[token < 0 ? drawn : token];
    }
    tester.run(step, [&](Operations& ops) { ops.count_tokens(*counts); });
    tester.expect_same(fmt::format("counts after {} updates", updates), tester.read(*counts, kPlaces), expected);
  }
}

}  // namespace

void add_sampling_cases(Cases& cases, bool is_full) {
  for (const int vocabulary : {300, 4099, 49152, 151936, 248320}) {
    if (!is_full && vocabulary > 50000) continue;
    cases.push_back({fmt::format("sample {}", vocabulary), [=](Tester& tester) { check_sampling(tester, vocabulary); },
                     false, vocabulary == 4099});
    cases.push_back({fmt::format("count_tokens {}", vocabulary),
                     [=](Tester& tester) { check_count_tokens(tester, vocabulary); }, false, vocabulary == 4099});
  }
  cases.push_back({"sample broken logits", check_broken_logits, false, true});
  cases.push_back({"drawn_token", check_drawn_tokens, false, true});
}

}  // namespace lockstep::check
