// A vision tower's operations, and what a decoder does differently for an image's rows.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "backend/vision.h"
#include "base/parallel.h"
#include "check/harness/tester.h"

namespace lockstep::check {
namespace {

using enum RowsKind;
using oracle::Doubles;

struct Place {
  int y;
  int x;
};

std::vector<Place> places_of(const PatchGrid& grid) {
  std::vector<Place> places;
  for (int top = 0; top < grid.height; top += grid.group) {
    for (int left = 0; left < grid.width; left += grid.group) {
      for (int i = 0; i < grid.group * grid.group; ++i) places.push_back({top + i / grid.group, left + i % grid.group});
    }
  }
  return places;
}

template <class Value>
Table tabulate(int rows, int width, const Value& value) {
  Table table(rows, width);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < width; ++column) table.row(row)[column] = static_cast<float>(value(row, column));
  }
  return table;
}

std::unique_ptr<Rows> empty_rows(Tester& tester, RowsKind kind, int count, int width) {
  std::unique_ptr<Rows> rows = tester.backend.make_patch_rows(kind, count, width);
  tester.poison(*rows, count);
  return rows;
}

template <class Program>
StepResult run(Tester& tester, const Program& program, const Step& step = {}) {
  return tester.run(step, [&](Operations& ops) { program(*ops.vision()); });
}

void check_patches(Tester& tester) {
  constexpr int kSize = 7;
  constexpr PatchGrid kGrid{4, 6, 2};
  constexpr PixelScale kScale{{100, 120, 140}, {50, 60, 70}};
  Image picture{kSize * kGrid.width + 3, kSize * kGrid.height + 1};
  for (const int byte : tester.random.indices(3 * picture.width * picture.height, 256)) picture.rgb.push_back(byte);
  const auto out = empty_rows(tester, kActivation, kGrid.patches(), 192);
  run(tester, [&](VisionOperations& ops) { ops.cut_patches(picture, kSize, kGrid, kScale, *out); });
  const std::vector<Place> places = places_of(kGrid);
  const Table expected = tabulate(kGrid.patches(), out->width, [&](int patch, int column) {
    if (column >= 3 * kSize * kSize) return 0.0;
    const int y = places[patch].y * kSize + column / (3 * kSize);
    const double byte = picture.rgb[3 * (y * picture.width + places[patch].x * kSize) + column % (3 * kSize)];
    return (byte - kScale.mean.at(column % 3)) / kScale.deviation.at(column % 3);
  });
  tester.expect_close("reference", tester.read(*out, kGrid.patches()), expected, tester.precision.rounded_sums());
}

void check_positions(Tester& tester, PositionTable kind) {
  constexpr int kWidth = 192;
  constexpr PatchGrid kGrid{6, 9, 3};
  const int side = kind == PositionTable::kAxes ? 11 : 7;
  const Table table = tester.random.normal_table(side * (kind == PositionTable::kAxes ? 2 : side), kWidth);
  const Table before = tester.random.normal_table(kGrid.patches(), kWidth);
  const auto vector = tester.backend.make_vector(table.values);
  const auto residual = tester.rows_from(kFloat, before);
  run(tester, [&](VisionOperations& ops) { ops.add_positions(kGrid, kind, side, *vector, *residual); });
  const std::vector<Place> places = places_of(kGrid);
  const auto tent = [&](int at, int count, int entry) {
    return std::max(0.0, 1 - std::abs(at * (side - 1.0) / (count - 1) - entry));
  };
  const Table expected = tabulate(kGrid.patches(), kWidth, [&](int patch, int column) {
    const auto [y, x] = places[patch];
    double sum = before.row(patch)[column];
    if (kind == PositionTable::kAxes) return sum + table.row(x)[column] + table.row(side + y)[column];
    for (int i = 0; i < side * side; ++i) {
      sum += tent(y, kGrid.height, i / side) * tent(x, kGrid.width, i % side) * table.row(i)[column];
    }
    return sum;
  });
  tester.expect_close("reference", tester.read(*residual, kGrid.patches()), expected, tester.precision.sums);
}

void check_layer_norm(Tester& tester, int width, int joined, int size, bool adds) {
  constexpr int kRows = 44;
  Table sums = tester.random.uniform_table(kRows, width, 2, 5);
  const Table update = tester.random.normal_table(kRows, width);
  const NormWeights weight = tester.make_norm(size);
  const NormWeights bias = tester.make_norm(size);
  const auto residual = tester.rows_from(kFloat, sums);
  const auto added = tester.rows_from(kActivation, update);
  const auto out = empty_rows(tester, kActivation, kRows / joined, width * joined);
  const LayerNorm norm{size, weight.vector.get(), bias.vector.get(), kEpsilon};
  run(tester,
      [&](VisionOperations& ops) { ops.add_layer_normalize(adds ? added.get() : nullptr, *residual, norm, *out); });
  if (adds) sums = oracle::add(sums, update);
  tester.expect_same("the residual", tester.read(*residual, kRows), sums);
  Table runs(sums.values, size);
  for (int row = 0; row < runs.rows(); ++row) {
    Doubles values = oracle::widen(runs.row(row));
    const double mean = std::reduce(values.begin(), values.end()) / size;
    for (double& value : values) value -= mean;
    values = oracle::rms_normalize(values, weight.values, kEpsilon);
    for (int i = 0; i < size; ++i) runs.row(row)[i] = static_cast<float>(values[i] + bias.values[i]);
  }
  tester.expect_close("reference", tester.read(*out, kRows / joined), Table(runs.values, out->width),
                      tester.precision.rounded_sums());
}

void check_gelu(Tester& tester, Gelu kind, bool is_gated) {
  constexpr int kRows = 19;
  constexpr int kWidth = 1088;
  const Table values = tester.random.normal_table(kRows, kWidth * (is_gated ? 2 : 1), 2);
  const auto in = tester.rows_from(kActivation, values);
  const auto other = empty_rows(tester, kActivation, kRows, kWidth);
  Rows& out = is_gated ? *other : *in;
  run(tester, [&](VisionOperations& ops) { ops.gelu(kind, *in, out); });
  const Table expected = tabulate(kRows, kWidth, [&](int row, int column) {
    const double x = values.row(row)[column];
    const double curve = kind == Gelu::kExact ? std::erf(x / std::numbers::sqrt2)
                                              : std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
    return x * (1 + curve) / 2 * (is_gated ? values.row(row)[kWidth + column] : 1);
  });
  tester.expect_close("reference", tester.read(out, kRows), expected, tester.precision.rounded_sums());
}

void check_clamp(Tester& tester) {
  constexpr int kRows = 19;
  constexpr int kWidth = 192;
  const Table values = tester.random.normal_table(kRows, kWidth, 3);
  const NormWeights norm = tester.make_norm(kWidth);
  const auto floats = tester.rows_from(kFloat, values);
  const auto normalized = empty_rows(tester, kNormalized, kRows, kWidth);
  const auto both = empty_rows(tester, kActivation, kRows, 2 * kWidth);
  tester.run({}, [&](Operations& ops) {
    ops.normalize(*floats, norm.norm(), *normalized);
    ops.vision()->clamp(*normalized, -1, 0.5F, *both, kWidth);
    ops.vision()->clamp(*floats, -2, 3, *floats, 0);
    ops.vision()->clamp(*floats, -1, 9, *both, 0);
  });
  const Table scaled = norm.apply(values);
  const Table expected = tabulate(kRows, 2 * kWidth, [&](int row, int column) {
    return column < kWidth ? std::clamp(values.row(row)[column], -1.0F, 3.0F)
                           : std::clamp(scaled.row(row)[column - kWidth], -1.0F, 0.5F);
  });
  tester.expect_close("reference", tester.read(*both, kRows), expected, tester.precision.rounded_sums());
}

void check_pool(Tester& tester) {
  constexpr int kRows = 11;
  constexpr int kCount = 9;
  constexpr int kWidth = 192;
  const Table values = tester.random.normal_table(kRows * kCount, kWidth);
  const NormWeights scale = tester.make_norm(kWidth);
  const NormWeights bias = tester.make_norm(kWidth);
  const auto residual = tester.rows_from(kFloat, values);
  const auto pooled = empty_rows(tester, kFloat, kRows, kWidth);
  const StepResult result = run(tester, [&](VisionOperations& ops) {
    ops.pool(*residual, kCount, *scale.vector, *bias.vector, *pooled);
    ops.keep_features(*pooled);
  });
  const Table expected = tabulate(kRows, kWidth, [&](int row, int column) {
    double sum = 0;
    for (int i = 0; i < kCount; ++i) sum += values.row(row * kCount + i)[column];
    return sum * scale.values[column] + bias.values[column];
  });
  const Table got = tester.read(*pooled, kRows);
  tester.expect_close("reference", got, expected, tester.precision.sums);
  if (result.hidden != got.values) tester.report("keep_features", "other values than the rows hold");
}

void check_added_embeddings(Tester& tester) {
  constexpr int kRows = 12;
  constexpr int kWidth = 192;
  Step step = plain_step(kRows);
  step.embedded_rows = {2, 3, 9};
  step.embedding_parts = 3;
  const Table embeddings = tester.random.normal_table(3, step.embedding_parts * kWidth);
  step.embeddings = embeddings.values;
  Table expected = tester.random.normal_table(kRows, kWidth);
  const auto residual = tester.rows_from(kFloat, expected);
  tester.run(step, [&](Operations& ops) {
    ops.place_embeddings(*residual);
    ops.vision()->add_embeddings(2, *residual);
  });
  const Table sums = oracle::add(embeddings.columns(0, kWidth), embeddings.columns(2 * kWidth, kWidth));
  for (int i = 0; i < sums.rows(); ++i) std::ranges::copy(sums.row(i), expected.row(step.embedded_rows[i]).begin());
  tester.expect_same("reference", tester.read(*residual, kRows), expected);
}

// `head_of(row, part, head)` gives a query, key or value; `seen(row)` the first key and the end.
template <class HeadOf, class Seen>
Table attend(std::span<const int> rows, int all_rows, int heads, int size, double scale, const HeadOf& head_of,
             const Seen& seen) {
  Table out(static_cast<int>(rows.size()), heads * size);
  parallel_for(heads, [&](int64_t task) {
    const auto head = static_cast<int>(task);
    std::vector<Doubles> keys;
    std::vector<Doubles> values;
    for (int row = 0; row < all_rows; ++row) {
      keys.push_back(head_of(row, 1, head));
      values.push_back(head_of(row, 2, head));
    }
    for (int i = 0; i < out.rows(); ++i) {
      const Doubles query = head_of(rows[i], 0, head);
      Doubles scores;
      std::vector<const Doubles*> weighed;
      for (auto [key, end] = seen(rows[i]); key < end; ++key) {
        scores.push_back(oracle::dot(query, keys[key]) * scale);
        weighed.push_back(&values[key]);
      }
      std::ranges::copy(oracle::weighted_mean(scores, weighed, size), out.row(i).begin() + head * size);
    }
  });
  return out;
}

// At most about 100, with the first and the last.
std::vector<int> sampled_rows(int count) {
  std::vector<int> rows;
  for (int row = 0; row < count; row += 1 + count / 100) rows.push_back(row);
  rows.push_back(count - 1);
  return rows;
}

void turn(double& first, double& second, double angle) {
  const double old = first;
  first = old * std::cos(angle) - second * std::sin(angle);
  second = second * std::cos(angle) + old * std::sin(angle);
}

void check_patch_attention(Tester& tester, PatchAttentionShape shape, const PatchGrid& grid, bool has_norms) {
  const int size = shape.head_size;
  const int quarter = size / 4;
  const int side = std::max(grid.height, grid.width);
  shape.score_scale = 1.4F / std::sqrt(static_cast<float>(size));
  const auto angle = [&](int position, int index) { return position * std::pow(100.0, -1.0 * index / quarter); };
  const Table rotations = tabulate(side, 2 * quarter, [&](int position, int i) {
    return i % 2 == 0 ? std::cos(angle(position, i / 2)) : std::sin(angle(position, i / 2));
  });
  const auto table = tester.backend.make_vector(rotations.values);
  const std::array norms{tester.make_norm(size), tester.make_norm(size), tester.make_norm(size)};
  PatchAttention attention{.shape = shape, .rotations = table.get(), .side = side};
  if (has_norms) attention.norms = {norms[0].norm(), norms[1].norm(), norms[2].norm()};
  const Table inputs = tester.random.normal_table(grid.patches(), 3 * shape.output_width(), has_norms ? 3 : 1);
  const auto projected = empty_rows(tester, kActivation, grid.patches() + 1, inputs.width);
  tester.backend.write_rows(inputs.values, *projected);
  const auto out = empty_rows(tester, kActivation, grid.patches(), shape.output_width());
  run(tester, [&](VisionOperations& ops) { ops.attend(*projected, grid, attention, *out); });

  const std::vector<Place> places = places_of(grid);
  const auto head_of = [&](int patch, int part, int head) {
    Doubles values =
        oracle::widen(inputs.row(patch).subspan(static_cast<size_t>(part * shape.heads + head) * size, size));
    if (has_norms) values = oracle::rms_normalize(values, norms.at(part).values, kEpsilon);
    for (int i = 0; part < 2 && i < quarter; ++i) {
      if (shape.rope == PatchRope::kWholeHead) {
        turn(values[i], values[2 * quarter + i], angle(places[patch].y, i));
        turn(values[quarter + i], values[3 * quarter + i], angle(places[patch].x, i));
      } else if (shape.rope == PatchRope::kHalves) {
        turn(values[i], values[quarter + i], angle(places[patch].x, i));
        turn(values[2 * quarter + i], values[3 * quarter + i], angle(places[patch].y, i));
      }
    }
    return values;
  };
  const std::vector<int> rows = sampled_rows(grid.patches());
  const Table expected = attend(rows, grid.patches(), shape.heads, size, shape.score_scale, head_of,
                                [&](int /*row*/) { return std::pair(0, grid.patches()); });
  tester.expect_close("reference", tester.read(*out, grid.patches()).gather(rows), expected,
                      tester.precision.attention(KvType::k16Bit));
}

// Two-way runs of several lengths, in one step and then in steps that begin inside them.
void check_two_way(Tester& tester, int head_size, int window) {
  constexpr int kLength = 700;
  constexpr std::array kRuns{TwoWayRows{3, 5}, TwoWayRows{8, 70}, TwoWayRows{230, 300}, TwoWayRows{690, 10}};
  const AttentionShape shape{.heads = 4,
                             .kv_heads = 2,
                             .head_size = head_size,
                             .score_scale = 1.4F / std::sqrt(static_cast<float>(head_size)),
                             .window = window};
  const Table inputs = tester.random.normal_table(kLength, shape.projected_width());
  const auto projected = tester.backend.make_rows(kActivation, kLength, shape.projected_width());
  const auto out = tester.backend.make_rows(kActivation, kLength, shape.output_width());
  const auto cache = tester.backend.make_cache({.attention_layers = {shape}}, {.slots = 1});
  const auto in_steps = [&](std::initializer_list<int> ends) {
    Table all(0, shape.output_width());
    for (const int end : ends) {
      const int first = all.rows();
      Step step = plain_step(end - first);
      step.sequences[0].position = first;
      for (const auto [start, rows] : kRuns) {
        const int from = std::max(start, first);
        if (from < start + rows && start < end)
          step.two_way.push_back({from - first, std::min(start + rows, end) - from});
      }
      tester.backend.write_rows(std::span(inputs.values).subspan(first * inputs.width, (end - first) * inputs.width),
                                *projected);
      tester.run(step, [&](Operations& ops) { ops.attend(*projected, {}, *cache, *out); });
      all.append(tester.read(*out, end - first).values);
    }
    return all;
  };
  const auto head_of = [&](int row, int part, int head) {
    const int index = part == 0 ? head : shape.heads + (part - 1) * shape.kv_heads + head / 2;
    return oracle::widen(inputs.row(row).subspan(static_cast<size_t>(index) * head_size, head_size));
  };
  const auto seen = [&](int row) {
    int end = row + 1;
    for (const auto [start, rows] : kRuns) end = row >= start ? std::max(end, start + rows) : end;
    return std::pair(std::max(row + 1 - window, 0), end);
  };
  std::vector<int> rows(kLength);
  std::iota(rows.begin(), rows.end(), 0);
  const Table whole = in_steps({kLength});
  tester.expect_close("reference", whole,
                      attend(rows, kLength, shape.heads, head_size, shape.score_scale, head_of, seen),
                      tester.precision.attention(KvType::k16Bit));
  tester.expect_same("cut between runs", in_steps({3, 8, 100, 230, 530, 531, 690, kLength}), whole);
  // A step may resume inside a run. The run's earlier rows saw less here, but their keys and values are the same.
  const Table resumed = in_steps({300, 697, kLength});
  std::erase_if(rows, [](int row) { return (row >= 230 && row < 300) || (row >= 690 && row < 697); });
  tester.expect_same("resumed inside a run", resumed.gather(rows), whole.gather(rows));
}

}  // namespace

void add_vision_cases(Cases& cases, bool is_full) {
  const auto add = [&](const std::string& name, std::function<void(Tester&)> body, bool is_quick = true) {
    cases.push_back({"vision " + name, std::move(body), true, is_quick});
  };
  add("cut_patches", check_patches);
  add("add_positions square", [](Tester& tester) { check_positions(tester, PositionTable::kSquare); });
  add("add_positions axes", [](Tester& tester) { check_positions(tester, PositionTable::kAxes); });
  add("layer norm 64", [](Tester& tester) { check_layer_norm(tester, 64, 1, 64, false); });
  add("layer norm 1152, joined after", [](Tester& tester) { check_layer_norm(tester, 1152, 4, 1152, true); });
  add("layer norm 1152, joined before", [](Tester& tester) { check_layer_norm(tester, 1152, 4, 4608, true); });
  add("gelu tanh", [](Tester& tester) { check_gelu(tester, Gelu::kTanh, false); });
  add("gelu exact", [](Tester& tester) { check_gelu(tester, Gelu::kExact, false); });
  add("gelu gated", [](Tester& tester) { check_gelu(tester, Gelu::kTanh, true); });
  add("clamp", check_clamp);
  add("pool", check_pool);
  add("add_embeddings", check_added_embeddings);
  const auto add_attention = [&](int heads, int size, PatchRope rope, const PatchGrid& grid, bool is_quick) {
    add(
        fmt::format("attend {}x{}, {} by {} patches", heads, size, grid.height, grid.width),
        [=](Tester& tester) {
          check_patch_attention(tester, {heads, size, 1, rope}, grid, rope == PatchRope::kHalves);
        },
        is_quick);
  };
  add_attention(2, 32, PatchRope::kWholeHead, {2, 2, 2}, true);
  add_attention(8, 72, PatchRope::kWholeHead, {14, 22, 2}, true);
  add_attention(8, 72, PatchRope::kHalves, {9, 15, 3}, false);
  add_attention(3, 64, PatchRope::kNone, {16, 16, 4}, false);
  if (is_full) add_attention(16, 72, PatchRope::kWholeHead, {64, 66, 2}, false);
  add("two-way rows, heads of 64, window 40", [](Tester& tester) { check_two_way(tester, 64, 40); });
  add(
      "two-way rows, heads of 128, window 400", [](Tester& tester) { check_two_way(tester, 128, 400); }, false);
  if (is_full)
    add(
        "two-way rows, heads of 256", [](Tester& tester) { check_two_way(tester, 256, 1024); }, false);
}

}  // namespace lockstep::check
