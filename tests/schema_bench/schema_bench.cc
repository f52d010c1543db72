// Times compiling schemas and filling their masks, on one core:
//
//   schema_bench SCHEMAS.jsonl SIZE TOKENIZER...
//
// The vocabulary is the first tokenizer's, filled up to SIZE with the tokens of the others.
// Each line has a "schema" and "tests", each of which has an instance as "data", as in JSONSchemaBench's MaskBench.
#include <algorithm>
#include <ctime>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "text/bpe/tokenizer_spec.h"
#include "text/grammar.h"

namespace lockstep {
namespace {

// The thread's own time, so that other work on the machine does not count.
template <class Action>
double microseconds(const Action& action) {
  timespec before{};
  timespec after{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
  action();
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
  return static_cast<double>(after.tv_sec - before.tv_sec) * 1e6 +
         static_cast<double>(after.tv_nsec - before.tv_nsec) / 1e3;
}

Json summary(std::vector<double> times) {
  if (times.empty()) fail("there was nothing to time");
  std::sort(times.begin(), times.end());
  return {{"count", times.size()},
          {"mean_us", std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size())},
          {"median_us", times[times.size() / 2]},
          {"p99_us", times[times.size() * 99 / 100]},
          {"most_us", times.back()}};
}

Tokenizer filled_up(const std::vector<Tokenizer>& sources, size_t size) {
  TokenizerSpec spec{.byte_level = true};
  std::set<std::string_view> known;
  for (const Tokenizer& source : sources) {
    const bool is_first = &source == sources.data();
    for (TokenId token = 0; token < source.size() && (is_first || spec.pieces.size() < size); ++token) {
      const std::string_view bytes = source.token_bytes(token);
      const bool is_new = known.insert(bytes).second && !source.is_special(token);
      if (is_first && source.is_special(token))
        spec.added.push_back({.text = std::string(bytes), .id = token, .special = true});
      if (is_first || is_new) spec.pieces.push_back(spell_bytes(bytes));
    }
  }
  spec.info = sources[0].info();
  return Tokenizer(std::move(spec));
}

Json measure(const Tokenizer& tokenizer, const Tokenizer& vocabulary, std::istream& cases) {
  const GrammarCompiler compiler(vocabulary);
  const double indexing = microseconds([&] { compiler.compile({}, {}); });
  std::vector<uint32_t> mask(ceil_div(vocabulary.size(), 32));
  std::vector<double> compiles;
  std::vector<double> masks;
  int refused = 0;
  for (std::string line; std::getline(cases, line);) {
    const Json entry = parse_json(line, "a line");
    const GrammarSpec spec{GrammarSpec::Kind::kJsonSchema, dump_json(entry.at("schema"))};
    std::shared_ptr<const Grammar> grammar;
    try {
      compiles.push_back(microseconds([&] { grammar = compiler.compile(spec, {}); }));
    } catch (const UsageError&) {
      ++refused;
      continue;
    }
    for (const Json& test : entry.at("tests")) {
      const std::unique_ptr<TokenConstraint> constraint = grammar->start();
      bool goes_on = true;
      for (const TokenId token :
           tokenizer.encode(dump_json(test.at("data"), 1), {.add_special = false, .parse_special = false})) {
        masks.push_back(microseconds([&] {
          constraint->fill_mask(mask);
          goes_on = constraint->accept(token);
        }));
        if (!goes_on) break;
      }
    }
  }
  return {{"vocabulary", vocabulary.size()},
          {"indexing_us", indexing},
          {"refused", refused},
          {"compile", summary(compiles)},
          {"mask", summary(masks)}};
}

}  // namespace
}  // namespace lockstep

int main(int count, char** arguments) {
  using namespace lockstep;
  try {
    if (count < 4) fail("usage: schema_bench SCHEMAS.jsonl SIZE TOKENIZER...");
    std::ifstream cases(arguments[1]);
    if (!cases) fail("cannot open {}", arguments[1]);
    std::vector<Tokenizer> sources;
    for (int i = 3; i < count; ++i) sources.push_back(Tokenizer::load(arguments[i]));
    fmt::print("{}\n", dump_json(measure(sources[0], filled_up(sources, std::stoul(arguments[2])), cases), 2));
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
