#include "check/harness/sequence_rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace lockstep::check {
namespace {

constexpr int kStepRows = 2048;
constexpr int kTexts = 3;
constexpr int kMostLanes = 20;
constexpr int kShortLength = 90;

// How a set of sequences is cut into steps.
struct Schedule {
  std::string name;
  std::function<int(int position, int length)> next_rows;
  int lanes = 1;
  int first_text = 0;
  bool drafts = false;  // adds tentative rows, of which only some are right
  bool moves = false;   // copies sequences to other slots and pages between steps
};

// One sequence in flight. It has two sets of pages and two slots to move between.
struct Lane {
  int text = 0;
  int length = 0;
  int position = 0;
  int kept = 0;
  std::array<std::vector<int>, 2> pages;
  std::array<int, 2> slots{};
  int side = 0;
  Table outputs;
  std::vector<std::string> launches;  // per position, what its step looked like
};

class SequenceRunner {
 public:
  SequenceRunner(Tester& tester, const SequenceOperation& operation) : tester_(tester), operation_(operation) {
    for (const int length : {operation.length, std::min(operation.length, 200), kShortLength}) {
      texts.push_back(operation.make_input(length));
    }
    rejected_ = operation.make_input(2 * kMaxTentative);
    const int host = tester.backend.info().has_own_memory ? 1 : 0;
    capacity_ = {.slots = 2 * kMostLanes, .host_pages = host, .host_slots = host};
    for (int lane = 0; lane < kMostLanes; ++lane) capacity_.pages += 2 * pages_for(lane_length(lane, 0));
    cache_ = tester.backend.make_cache(operation.cache_shape, capacity_);
    const int rows = std::min(kStepRows, operation.length + 400);
    for (const int width : operation.input_widths.empty() ? std::vector{texts[0].width} : operation.input_widths) {
      in_.push_back(tester.backend.make_rows(RowsKind::kActivation, rows, width));
    }
    out_ = tester.backend.make_rows(RowsKind::kActivation, rows, operation.output_width);
    spare_ = tester.backend.make_rows(RowsKind::kActivation, rows, operation.output_width);
  }

  // Pages and slots are dealt anew each time, and hold whatever earlier schedules left.
  std::vector<Lane> run(const Schedule& schedule) {
    std::vector<Lane> lanes = deal(schedule);
    const auto is_open = [](const Lane& lane) { return lane.position < lane.length; };
    while (std::any_of(lanes.begin(), lanes.end(), is_open)) run_step(schedule, lanes);
    return lanes;
  }

  std::vector<Table> texts;  // the inputs of whole sequences, of which each lane runs one

 private:
  // A sequence's rows in one step, of which the first `accepted` count.
  struct Share {
    Lane* lane;
    int accepted;
  };

  static int pages_for(int length) { return ceil_div(length + kMaxTentative, kPageTokens); }

  int lane_length(int lane, int first_text) const {
    return lane < kTexts ? texts[(lane + first_text) % kTexts].rows() : kShortLength - 3 * lane;
  }

  std::vector<Lane> deal(const Schedule& schedule) {
    const std::vector<int> pages = tester_.random.permutation(capacity_.pages);
    const std::vector<int> slots = tester_.random.permutation(capacity_.slots);
    auto next_page = pages.begin();
    auto next_slot = slots.begin();
    std::vector<Lane> lanes(schedule.lanes);
    for (int i = 0; i < schedule.lanes; ++i) {
      Lane& lane = lanes[i];
      lane.text = (i + schedule.first_text) % kTexts;
      lane.length = lane_length(i, schedule.first_text);
      lane.outputs = Table::with_room(lane.length, operation_.output_width);
      for (int side = 0; side < 2; ++side) {
        lane.pages[side].assign(next_page, next_page + pages_for(lane.length));
        next_page += pages_for(lane.length);
        lane.slots[side] = *next_slot++;
      }
    }
    return lanes;
  }

  void move(Lane& lane) {
    const bool through_host = capacity_.host_pages > 0 && tester_.random.below(2) == 0;
    const auto copy = [&](void (Cache::*copy_one)(int, int), int from, int host, int to) {
      if (through_host) ((*cache_).*copy_one)(from, host);
      ((*cache_).*copy_one)(through_host ? host : from, to);
    };
    const int other = 1 - lane.side;
    if (operation_.cache_shape.has_slots()) {
      copy(&Cache::copy_slot, lane.slots[lane.side], capacity_.slots, lane.slots[other]);
    }
    if (operation_.cache_shape.has_pages()) {
      for (int page = 0; page < ceil_div(lane.position, kPageTokens); ++page) {
        copy(&Cache::copy_page, lane.pages[lane.side][page], capacity_.pages, lane.pages[other][page]);
      }
    }
    lane.side = other;
  }

  // Returns how many of the added rows are accepted; 0 if the step has no room.
  int add_to_step(const Schedule& schedule, Lane& lane, Step& step, Table& input) {
    const int left = lane.length - lane.position;
    const int room = out_->capacity - input.rows() - (schedule.drafts ? kMaxTentative : 0);
    const int certain = std::min({schedule.next_rows(lane.position, lane.length), left, room});
    if (certain <= 0) return 0;
    if (schedule.moves && lane.position > 0 && tester_.random.below(4) == 0) move(lane);
    const int tentative = schedule.drafts ? tester_.random.below(kMaxTentative + 1) : 0;
    const int kept = std::min(tester_.random.below(tentative + 1), left - certain);
    step.sequences.push_back({.first_row = input.rows(),
                              .rows = certain + tentative,
                              .position = lane.position,
                              .first_page = static_cast<int>(step.pages.size()),
                              .state_slot = lane.slots[lane.side],
                              .tentative = tentative,
                              .kept = lane.kept});
    const std::vector<int>& pages = lane.pages[lane.side];
    step.pages.insert(step.pages.end(), pages.begin(),
                      pages.begin() + ceil_div(lane.position + certain + tentative, kPageTokens));
    for (int i = 0; i < certain + kept; ++i) input.append(texts[lane.text].row(lane.position + i));
    for (int i = kept; i < tentative; ++i) input.append(rejected_.row(tester_.random.below(rejected_.rows())));
    for (int i = 0; operation_.rope_position && i < certain + tentative; ++i) {
      step.rope_positions.push_back(operation_.rope_position(lane.position + i));
    }
    lane.kept = kept;
    return certain + kept;
  }

  void write_inputs(const Table& input) {
    int first = 0;
    for (const std::unique_ptr<Rows>& rows : in_) {
      tester_.backend.write_rows(input.columns(first, rows->width).values, *rows);
      first += rows->width;
    }
  }

  void run_step(const Schedule& schedule, std::vector<Lane>& lanes) {
    Step step;
    Table input(0, texts[0].width);
    std::vector<Share> shares;
    for (const int index : tester_.random.permutation(schedule.lanes)) {
      const int accepted = add_to_step(schedule, lanes[index], step, input);
      if (accepted > 0) shares.push_back({&lanes[index], accepted});
    }
    step.tokens.resize(input.rows());
    for (int row = 0; operation_.token_of && row < input.rows(); ++row)
      step.tokens[row] = operation_.token_of(input.row(row));
    write_inputs(input);
    tester_.poison(*out_, std::min(input.rows(), 64));
    const CacheShape& shape = operation_.cache_shape;
    const size_t layers = shape.attention_layers.size() + shape.delta_layers.size() + shape.latent_layers.size() +
                          shape.indexed_layers.size() + shape.ngram_layers.size();
    tester_.run(step, [&](Operations& ops) {
      for (size_t i = 0; i < layers; ++i) operation_.run_layer(ops, i, in_, *cache_, i == layers / 2 ? *out_ : *spare_);
    });
    const Table output = tester_.read(*out_, input.rows());
    for (size_t i = 0; i < shares.size(); ++i) {
      const StepSequence& sequence = step.sequences[i];
      Lane& lane = *shares[i].lane;
      for (int row = 0; row < shares[i].accepted; ++row) lane.outputs.append(output.row(sequence.first_row + row));
      lane.position += shares[i].accepted;
      lane.launches.resize(lane.position, fmt::format("position={} rows={} tentative={} kept={} first_row={} in m={}",
                                                      sequence.position, sequence.rows, sequence.tentative,
                                                      sequence.kept, sequence.first_row, input.rows()));
    }
  }

  Tester& tester_;
  const SequenceOperation& operation_;
  Table rejected_;
  CacheCapacity capacity_;
  std::unique_ptr<Cache> cache_;
  SequenceInputs in_;
  std::unique_ptr<Rows> out_;
  std::unique_ptr<Rows> spare_;
};

bool is_near(int position, std::span<const int> edges, int reach) {
  return std::any_of(edges.begin(), edges.end(),
                     [&](int edge) { return position >= edge - reach && position < edge + reach; });
}

// Where kernels change course: the start, the end, and both sides of the largest round positions.
bool is_near_edge(int position, int length, std::span<const int> edges, int reach) {
  const int period = length > 4096 ? 2048 : 256;
  return position < 70 || position >= length - reach || (position + reach) % period < 2 * reach ||
         is_near(position, edges, reach);
}

std::vector<int> sampled_positions(int length, std::span<const int> edges) {
  std::vector<int> positions;
  const int stride = length / 40 | 1;
  for (int position = 0; position < length; ++position) {
    if (is_near_edge(position, length, edges, 2) || position % stride == 0) positions.push_back(position);
  }
  return positions;
}

int whole(int /*position*/, int length) { return length; }

std::vector<Schedule> schedules(Random& random, std::span<const int> edges) {
  const auto decode_near_edges = [edges](int position, int length) {
    int rows = 1;
    while (!is_near_edge(position, length, edges, 5) && !is_near_edge(position + rows, length, edges, 5)) ++rows;
    return rows;
  };
  const auto any_size = [&random](int position, int /*length*/) {
    constexpr std::array kSizes = {1, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 100, 129, 257};
    return kSizes[random.below(kSizes.size())] * (position > 1200 && random.below(2) == 0 ? 8 : 1);
  };
  const auto mostly_one = [edges](int position, int length) {
    const auto is_decoded = [&](int at) { return at < 70 || at >= length - 30 || is_near(at, edges, 12); };
    int rows = 1;
    while (!is_decoded(position) && !is_decoded(position + rows)) ++rows;
    return rows;
  };
  const auto few = [&random, mostly_one](int position, int length) {
    return mostly_one(position, length) + (random.below(4) == 0 ? random.below(20) : 0);
  };
  return {{"repeatable", whole},
          {"decoded", decode_near_edges},
          {"split anywhere", any_size},
          {"with batch mates", any_size, 5},
          {"decoded in a batch", mostly_one, kMostLanes},
          {"rolled back", few, 3, 0, true},
          {"copied", few, 3, 0, true, true}};
}

void expect_reference(Tester& tester, const std::string& rule, const Table& got, const Table& expected,
                      std::span<const int> positions, double limit) {
  ErrorComparison comparison(limit);
  for (int i = 0; i < std::ssize(positions); ++i) comparison.add(positions[i], got.row(positions[i]), expected.row(i));
  tester.expect(rule, comparison);
}

// Returns whether the bits agree.
bool expect_same_lanes(Tester& tester, const std::string& rule, const std::vector<Lane>& lanes,
                       const std::vector<Table>& baselines) {
  BitComparison comparison;
  std::string first_launch;
  for (const Lane& lane : lanes) {
    for (int position = 0; position < lane.length; ++position) {
      comparison.add(position, lane.outputs.row(position), baselines[lane.text].row(position));
      if (first_launch.empty() && comparison.mismatches().rows() > 0) first_launch = lane.launches[position];
    }
  }
  tester.expect(fmt::format("{}, first at {}", rule, first_launch), comparison);
  return first_launch.empty();
}

void check_control(Tester& tester, SequenceRunner& runner, const Table& baseline, int reach) {
  constexpr int kMoved = 37;
  for (float& value : runner.texts.back().row(kMoved)) value = -value;
  const Table changed = runner.run({"", whole, 1, kTexts - 1}).front().outputs;
  BitComparison earlier;
  for (int position = 0; position < kMoved; ++position)
    earlier.add(position, changed.row(position), baseline.row(position));
  tester.expect("can fail, rows before a changed one", earlier);
  if (same_bits(changed.row(kMoved + reach), baseline.row(kMoved + reach))) {
    tester.report("can fail", "a changed row did not reach the next one");
  }
}

}  // namespace

void check_sequence_rules(Tester& tester, const SequenceOperation& operation) {
  if (!tester.is_supported({.cache = operation.cache_shape}, operation.is_unusual)) return;
  SequenceRunner runner(tester, operation);
  std::vector<Table> baselines;
  for (int text = 0; text < kTexts; ++text) {
    baselines.push_back(std::move(runner.run({"", whole, 1, text}).front().outputs));
  }
  const std::vector<int> positions = sampled_positions(operation.length, operation.edges);
  const Table expected = operation.expected(runner.texts[0], positions);
  expect_reference(tester, "reference, prefilled", baselines[0], expected, positions, operation.limit);
  for (const Schedule& schedule : schedules(tester.random, operation.edges)) {
    if (tester.is_quick && !schedule.moves) continue;
    const std::vector<Lane> lanes = runner.run(schedule);
    if (expect_same_lanes(tester, schedule.name, lanes, baselines)) continue;
    expect_reference(tester, "reference, " + schedule.name, lanes[0].outputs, expected, positions, operation.limit);
  }
  if (!tester.is_quick) check_control(tester, runner, baselines.back(), operation.reach);
}

}  // namespace lockstep::check
