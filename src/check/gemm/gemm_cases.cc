#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "check/gemm/adapters.h"
#include "check/harness/row_rules.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

using enum RowsKind;

// More tokens than the wgmma GEMMs take through all rows at a time.
constexpr int kSeveralBands = 4500;

struct Part {
  std::string format;
  int rows;
};

struct Gemm {
  std::vector<Part> parts;
  int cols = 0;
  bool has_bias = false;
  int capacity = 0;  // of the rows; 0 for the usual
  Gating gating;
  int activation_bits = 16;
  bool has_adapters = false;
};

// A random matrix on the host and on the back end.
struct TestMatrix {
  TestMatrix(Tester& tester, const Gemm& gemm, bool gated = false) : source{.gated = gated, .gating = gemm.gating} {
    for (const Part& part : gemm.parts) {
      const Weights& added = parts.emplace_back(weight_format(part.format), part.rows, gemm.cols, tester.random);
      source.parts.push_back(added.view);
      rows += part.rows;
      limit = std::max(limit, tester.precision.gemm(added.view));
    }
    if (gemm.has_bias) source.bias = tester.random.uniform_vector(rows, -1, 1);
    tester.is_supported({.matrices = {&source}});
    matrix = tester.backend.make_matrix(source);
    if (!gemm.has_adapters) return;
    adapters.emplace(tester, source, *matrix);
    // The first product's result is an activation.
    limit = std::hypot(limit, tester.precision.activation);
  }

  std::vector<Weights> parts;
  MatrixSource source;
  std::unique_ptr<Matrix> matrix;
  std::optional<TestAdapters> adapters;
  int rows = 0;
  double limit = 0;
};

RowOperation operation_for(Tester& tester, const Gemm& gemm) {
  const int usual = most_rows(tester, std::max(gemm.cols, gemm.parts.front().rows));
  RowOperation operation(tester, gemm.capacity > 0 ? gemm.capacity : usual);
  if (gemm.has_adapters) operation.adapters = TestAdapters::kSlots;
  return operation;
}

// `quantized(type)` gives the inputs of the parts that round them to their own type.
template <class Quantized>
Table expected_gemm(const Tester& tester, const Table& in, const TestMatrix& weights, Quantized quantized) {
  const MatrixSource& source = weights.source;
  Table out = oracle::project(in, source);
  int first = 0;
  for (const MatrixView& part : source.parts) {
    if (tester.precision.quantizes_inputs(part)) {
      MatrixSource alone{{part}};
      if (!source.bias.empty()) alone.bias.assign(&source.bias[first], &source.bias[first] + part.rows);
      const Table own = oracle::project(quantized(part.type), alone);
      for (int i = 0; i < in.rows(); ++i) std::ranges::copy(own.row(i), out.row(i).begin() + first);
    }
    first += part.rows;
  }
  if (weights.adapters) weights.adapters->apply(in, out);
  return out;
}

Table expected_gemm(const Tester& tester, const Table& in, const TestMatrix& weights) {
  return expected_gemm(tester, in, weights, [&](DType type) { return oracle::quantize_inputs(in, type); });
}

// What is quantised is x * weight as the rows hold it, and 1 / rms follows.
Table quantize_normalized(const Table& in, const NormWeights& norm, DType type) {
  Table stored = in;
  for (size_t i = 0; i < in.values.size(); ++i)
    stored.values[i] = round_to_bf16(in.values[i] * norm.values[i % in.width]);
  Table out = oracle::quantize_inputs(stored, type);
  for (int i = 0; i < in.rows(); ++i) {
    double squares = 0;
    for (const double value : in.row(i)) squares += value * value;
    for (float& value : out.row(i)) value /= static_cast<float>(std::sqrt(squares / in.width + kEpsilon));
  }
  return out;
}

template <RowsKind kOutput>
void check_project(Tester& tester, const Gemm& gemm) {
  const TestMatrix weights(tester, gemm);
  // A bias would drown the smallest of uneven rows.
  const Table pool =
      gemm.has_bias ? tester.random.wide_table(kPoolRows, gemm.cols) : tester.random.uneven_table(kPoolRows, gemm.cols);
  const double limit = std::hypot(weights.limit, kOutput == kActivation ? tester.precision.activation : 0);
  RowOperation operation = operation_for(tester, gemm);
  const Rows& in = operation.input(kActivation, pool);
  Rows& out = operation.output(kOutput, expected_gemm(tester, pool, weights), limit);
  operation.check([&](Operations& ops) { ops.project(in, *weights.matrix, out); });
}

// A back end need not take every width, but must not get one wrong.
void check_unusual(Tester& tester, const Gemm& gemm) {
  const MatrixSource source{{{weight_format(gemm.parts[0].format).type, gemm.parts[0].rows, gemm.cols}}};
  if (tester.is_supported({.matrices = {&source}}, true)) check_project<kFloat>(tester, gemm);
}

template <bool kIsGated>
void check_after_norm(Tester& tester, const Gemm& gemm) {
  const TestMatrix weights(tester, gemm, kIsGated);
  NormWeights norm = tester.make_norm(gemm.cols);
  if (gemm.gating.limit > 0) {
    // About a third of the sums then lie beyond the limit.
    for (float& value : norm.values) value *= gemm.gating.limit;
    norm.vector = tester.backend.make_vector(norm.values);
  }
  Table pool = tester.random.uneven_table(kPoolRows, gemm.cols);
  // One row is so small that epsilon matters.
  std::copy_n(tester.random.normal_table(1, pool.width, 1e-3F).values.begin(), pool.width, pool.values.begin());
  Table expected = expected_gemm(tester, norm.apply(pool), weights,
                                 [&](DType type) { return quantize_normalized(pool, norm, type); });
  double limit = std::hypot(weights.limit, tester.precision.activation);
  if (kIsGated) {
    expected = oracle::gate(expected, gemm.gating);
    limit *= 2;
  }
  RowOperation operation = operation_for(tester, gemm);
  const Rows& residual = operation.input(kFloat, pool);
  Rows& normalized = operation.rows(kNormalized, gemm.cols);
  Rows& out = operation.output(kIsGated ? kActivation : kFloat, expected, limit);
  operation.check([&](Operations& ops) {
    ops.normalize(residual, norm.norm(), normalized);
    kIsGated ? ops.project_gated(normalized, *weights.matrix, out) : ops.project(normalized, *weights.matrix, out);
  });
}

void check_add_normalize(Tester& tester, const Gemm& gemm) {
  const TestMatrix weights(tester, gemm);
  RowOperation operation = operation_for(tester, gemm);
  Rows& normalized = operation.normalized_output(weights.rows);
  const NormWeights norm = tester.make_norm(weights.rows);
  const Table pool = tester.random.wide_table(kPoolRows, gemm.cols);
  const Table before = tester.random.wide_table(kPoolRows, weights.rows);
  const Rows& in = operation.input(kActivation, pool);
  Rows& residual = operation.input(kFloat, before);
  // A GEMM's result is an activation before it joins the residual.
  const double limit = std::hypot(weights.limit, tester.precision.activation);
  operation.expect_residual(residual, oracle::add(expected_gemm(tester, pool, weights), before), limit, norm,
                            std::hypot(limit, tester.precision.sums));
  operation.check(
      [&](Operations& ops) { ops.project_add_normalize(in, *weights.matrix, residual, norm.norm(), normalized); });
}

// An RMSNorm may quantise its rows for the FP8 GEMM that follows. Where the residual has an error, some codes fall on
// the other side of a step, so the reference can only bound the whole quantisation. Row identity is the sharp test.
void check_add_normalize_and_project(Tester& tester, const Gemm& gemm) {
  constexpr double kFp8Rounding = 0x1p-4;
  const TestMatrix first(tester, gemm);
  const TestMatrix next(tester, {{{"FP8_BLOCK", 256}}, first.rows});
  const NormWeights norm = tester.make_norm(first.rows);
  const Table pool = tester.random.wide_table(kPoolRows, gemm.cols);
  const Table before = tester.random.wide_table(kPoolRows, first.rows);
  const Table sum = oracle::add(expected_gemm(tester, pool, first), before);
  RowOperation operation = operation_for(tester, gemm);
  const Rows& in = operation.input(kActivation, pool);
  Rows& residual = operation.input(kFloat, before);
  Rows& normalized = operation.rows(kNormalized, first.rows);
  Rows& out = operation.output(kFloat, oracle::project(norm.apply(sum), next.source), kFp8Rounding);
  operation.check([&](Operations& ops) {
    ops.project_add_normalize(in, *first.matrix, residual, norm.norm(), normalized);
    ops.project(normalized, *next.matrix, out);
  });
}

// All that lies between two mixers. A fused GEMV runs it in one launch, in which each matrix feeds the next. The parts
// are those of the last matrix, and the MLP is three times as wide as its inputs.
void check_chain(Tester& tester, const Gemm& gemm) {
  const std::string& format = gemm.parts[0].format;
  const int hidden = gemm.cols;
  const TestMatrix output(tester, {{{format, hidden}}, hidden});
  const TestMatrix gate_up(tester, {{{format, 3 * hidden}, {format, 3 * hidden}}, hidden}, true);
  const TestMatrix down(tester, {{{format, hidden}}, 3 * hidden});
  const TestMatrix next(tester, gemm);
  const NormWeights norm = tester.make_norm(hidden);
  const Table pool = tester.random.wide_table(kPoolRows, hidden);
  const Table before = tester.random.wide_table(kPoolRows, hidden);
  const Table mixed = oracle::add(oracle::project(pool, output.source), before);
  const Table gated = oracle::gate(oracle::project(norm.apply(mixed), gate_up.source), {});
  const Table after = oracle::add(oracle::project(gated, down.source), mixed);
  RowOperation operation = operation_for(tester, gemm);
  const Rows& in = operation.input(kActivation, pool);
  Rows& residual = operation.input(kFloat, before);
  Rows& normalized = operation.rows(kNormalized, hidden);
  Rows& inner = operation.rows(kActivation, 3 * hidden);
  const double limit = 4 * std::hypot(next.limit, tester.precision.activation);
  Rows& out = operation.output(kFloat, oracle::project(norm.apply(after), next.source), limit);
  operation.check([&](Operations& ops) {
    ops.project_add_normalize(in, *output.matrix, residual, norm.norm(), normalized);
    ops.project_gated(normalized, *gate_up.matrix, inner);
    ops.project_add_normalize(inner, *down.matrix, residual, norm.norm(), normalized);
    ops.project(normalized, *next.matrix, out);
  });
}

struct Operation {
  const char* name;
  void (*check)(Tester&, const Gemm&);
};

constexpr Operation kToFloat{"project", check_project<kFloat>};
constexpr Operation kToActivation{"project_to_activation", check_project<kActivation>};
constexpr Operation kAfterNorm{"normalize+project", check_after_norm<false>};
constexpr Operation kGated{"normalize+project_gated", check_after_norm<true>};
constexpr Operation kAddNormalize{"project_add_normalize", check_add_normalize};
constexpr Operation kAddAndProject{"project_add_normalize+project", check_add_normalize_and_project};
constexpr Operation kChain{"project chain", check_chain};

Case& add(Cases& cases, const Operation& operation, const Gemm& gemm) {
  std::string formats;
  std::string rows;
  for (const Part& part : gemm.parts) {
    const bool repeats = formats == part.format;
    if (!repeats) formats += (formats.empty() ? "" : "|") + part.format;
    rows += (rows.empty() ? "" : "+") + std::to_string(part.rows);
  }
  std::string extras = gemm.has_bias ? " bias" : "";
  if (gemm.gating.activation == Activation::kGelu) extras += " gelu";
  if (gemm.gating.limit > 0) extras += fmt::format(" limit {}", gemm.gating.limit);
  if (gemm.has_adapters) extras += " lora";
  if (gemm.activation_bits < 16) extras += fmt::format(" a{}", gemm.activation_bits);
  return cases.emplace_back(Case{fmt::format("{} {} {}x{}{}", operation.name, formats, rows, gemm.cols, extras),
                                 [operation, gemm](Tester& tester) { operation.check(tester, gemm); }, false, false,
                                 gemm.activation_bits});
}

void add_small_gemms(Cases& cases, const WeightFormat& format) {
  const std::string& name = format.name;
  const int narrow = format.fits(64) ? 64 : 256;
  const int odd = format.fits(576) ? 576 : 768;
  add(cases, kToFloat, {{{name, 64}}, narrow});
  const bool is_common = name == "Q4_K" || name == "NVFP4" || name == "BF16";
  Case& ragged = add(cases, kToFloat, {{{name, 133}}, odd});
  ragged.across_variants = is_common;
  ragged.is_quick = true;
  add(cases, kToActivation, {{{name, 133}}, 256, true}).is_quick = is_common;
  add(cases, kAfterNorm, {{{name, 72}}, odd, true});
  add(cases, kGated, {{{name, 192}, {name, 192}}, 256}).is_quick = is_common;
  add(cases, kAddNormalize, {{{name, 192}}, 512, name == "BF16" || name == "Q8_0"}).is_quick = is_common;
}

void add_stacked_gemms(Cases& cases) {
  for (const Operation& operation : {kToFloat, kToActivation, kAfterNorm}) {
    add(cases, operation, {{{"Q4_K", 128}, {"Q5_K", 64}, {"Q6_K", 64}}, 512, true}).is_quick = true;
    add(cases, operation, {{{"NVFP4", 133}, {"NVFP4", 64}, {"BF16", 4}, {"BF16", 4}}, 320});
    add(cases, operation, {{{"Q8_0", 4}, {"FP8_BLOCK", 200}, {"F32", 4}, {"FP8_ROW", 37}, {"FP8", 1}}, 384, true});
  }
  add(cases, kChain, {{{"Q4_K", 128}, {"Q6_K", 64}}, 256});
  add(cases, kChain, {{{"BF16", 133}}, 192}).across_variants = true;
  // One launch changes its codebook twice.
  add(cases, kChain, {{{"IQ2_XS", 128}, {"IQ1_S", 64}, {"IQ3_XXS", 64}}, 256}).across_variants = true;
  add(cases, kGated, {{{"Q4_K", 192}, {"Q6_K", 192}}, 512});
  add(cases, kGated, {{{"IQ4_XS", 128}, {"IQ3_S", 128}}, 256});
  add(cases, kGated, {{{"NVFP4_PLANES", 64}, {"FP8_ROW", 64}}, 192});
}

void add_gatings(Cases& cases) {
  for (const Gating gating : {Gating{Activation::kGelu}, {Activation::kSilu, 7}, {Activation::kSilu, 10}}) {
    add(cases, kGated, {.parts = {{"NVFP4", 192}, {"NVFP4", 192}}, .cols = 256, .gating = gating});
    add(cases, kGated, {.parts = {{"Q4_0", 192}, {"Q5_0", 192}}, .cols = 256, .gating = gating});
  }
}

void add_large_gemms(Cases& cases) {
  for (const WeightFormat& format : weight_formats()) {
    if (format.fits(576)) add(cases, kToFloat, {{{format.name, 1536}}, 576});
    add(cases, kToFloat, {{{format.name, 4096}}, 4096});
  }
  for (const char* name : {"NVFP4", "Q4_K", "FP8_BLOCK", "BF16"}) {
    add(cases, kGated, {{{name, 12288}, {name, 12288}}, 4096});
    add(cases, kAddNormalize, {{{name, 4096}}, 12288});
    add(cases, kToActivation, {{{name, 4096}}, 4096, false, 2048});
  }
  add(cases, kGated, {.parts = {{"Q4_0", 2112}, {"Q4_0", 2112}}, .cols = 2816, .gating = {Activation::kGelu}});
  add(cases, kAddNormalize, {{{"Q5_0", 2816}}, 2112});
  add(cases, kAddNormalize, {{{"Q4_0", 5376}}, 21504});
  // The longer the inputs, the fewer copies of a codebook fit beside them.
  for (const char* name : {"IQ2_XXS", "IQ3_S"}) add(cases, kToFloat, {{{name, 4096}}, 14336});
  add(cases, kToFloat, {{{"NVFP4", 12288}}, 4096});
  add(cases, kToFloat, {{{"Q6_K", 4096}}, 12288});
  add(cases, kChain, {{{"NVFP4", 8192}, {"Q8_0", 64}}, 4608, false, 33}).across_variants = true;
  add(cases, kAddNormalize, {{{"NVFP4", 2048}}, 4096}).across_variants = true;
  add(cases, kAfterNorm, {{{"Q5_K", 8192}, {"Q4_K", 4096}, {"Q8_0", 32}, {"Q8_0", 32}}, 4096});
  add(cases, kAfterNorm, {{{"Q6_K", 50257}}, 1024, false, 129});
  add(cases, kToFloat, {{{"FP8", 133}}, 4096});
  for (const int rows : {8192, 128, 64}) add(cases, kToFloat, {{{"FP8_BLOCK", rows}}, 4096});
  add(cases, kToFloat, {{{"FP8_ROW", 1024}}, 2048});
  for (const int rows : {128, 32}) add(cases, kToFloat, {{{"F32", rows}}, 4096});
  add(cases, kToFloat, {{{"F32", 24}}, 8192, false, 2048});
  add(cases, kToActivation, {{{"NVFP4", 1024}}, 256, false, kSeveralBands});
  add(cases, kToFloat, {{{"NVFP4", 256}}, 256});
  add(cases, kToFloat, {{{"NVFP4", 1024}}, 2048});
}

void add_quantized_inputs(Cases& cases, int bits, std::initializer_list<const char*> names) {
  const auto add_case = [&](const Operation& operation, Gemm gemm) -> Case& {
    gemm.activation_bits = bits;
    return add(cases, operation, gemm);
  };
  for (const char* name : names) {
    add_case(kToFloat, {{{name, 64}}, 64});
    add_case(kToFloat, {{{name, 133}}, 576}).is_quick = true;
    add_case(kAfterNorm, {{{name, 136}, {name, 37}, {name, 200}, {"BF16", 4}}, 384, true});
    add_case(kToActivation, {{{"Q8_0", 4}, {name, 200}}, 256, true});
    add_case(kAfterNorm, {{{name, 384}, {"BF16", 32}, {"Q8_0", 32}}, 320}).is_quick = true;
    add_case(kGated, {{{name, 192}, {name, 192}}, 256}).is_quick = true;
    add_case(kAddNormalize, {{{name, 192}}, 512}).is_quick = true;
  }
  add_case(kGated, {{{"NVFP4", 64}, {"FP8_ROW", 64}}, 192});
  for (const char* name : {"FP8_BLOCK", "BF16"}) add_case(kAddAndProject, {{{name, 320}}, 1024}).is_quick = true;
}

void add_large_fp8_inputs(Cases& cases) {
  const auto add_case = [&](const Operation& operation, std::vector<Part> parts, int cols, int capacity = 0) -> Case& {
    return add(cases, operation, {.parts = std::move(parts), .cols = cols, .capacity = capacity, .activation_bits = 8});
  };
  for (const char* name : {"FP8", "FP8_ROW", "FP8_BLOCK"}) {
    for (const int rows : {128, 64, 133}) add_case(kToFloat, {{name, rows}}, 4096);
    add_case(kToFloat, {{name, 1024}}, 2048).across_variants = true;
  }
  add_case(kToFloat, {{"FP8_BLOCK", 8192}}, 4096);
  add_case(kToActivation, {{"FP8", 8192}}, 4096, 2048);
  add_case(kGated, {{"FP8_BLOCK", 12288}, {"FP8_BLOCK", 12288}}, 4096);
  add_case(kAddNormalize, {{"FP8_BLOCK", 4096}}, 12288).across_variants = true;
  add_case(kAfterNorm, {{"FP8_BLOCK", 12288}, {"BF16", 64}}, 4096);
  add_case(kToActivation, {{"FP8_BLOCK", 1024}, {"BF16", 64}}, 256, kSeveralBands);
  add_case(kAddAndProject, {{"FP8_BLOCK", 5120}}, 256);
  // A row too wide for the RMSNorm to quantise.
  add_case(kAddAndProject, {{"FP8_BLOCK", 16512}}, 128, 129);
  // More inputs than the persistent fused GEMV holds of one token, and more tokens than the quantiser holds.
  add_case(kToFloat, {{"FP8_BLOCK", 64}}, 33024);
  add_case(kToFloat, {{"FP8_BLOCK", 64}}, 128, 16500);
  add_case(kToFloat, {{"FP8_BLOCK", 4352}}, 16896);
}

void add_large_nvfp4_inputs(Cases& cases) {
  for (const auto& [rows, cols] : {std::pair{256, 256}, {4096, 4096}, {12288, 4096}, {4096, 12288}}) {
    add(cases, kToFloat, {.parts = {{"NVFP4_PLANES", rows}}, .cols = cols, .activation_bits = 4});
  }
}

// Rows without an adapter are launched alone as steps without any, so row identity holds them to the plain GEMM's bits.
void add_gemms_with_adapters(Cases& cases, bool is_full) {
  const auto add_case = [&](const Operation& operation, Gemm gemm, int activation_bits = 16) -> Case& {
    gemm.has_adapters = true;
    gemm.activation_bits = activation_bits;
    return add(cases, operation, gemm);
  };
  for (const char* name : {"BF16", "Q4_K", "NVFP4"}) {
    const bool is_plain = name == std::string_view("BF16");
    Case& stacked = add_case(kToActivation, {{{name, 128}, {name, 64}, {name, 37}}, 1280, true});
    stacked.is_quick = stacked.across_variants = is_plain;
    add_case(kGated, {{{name, 200}, {name, 200}}, 256}).is_quick = is_plain;
    add_case(kAddNormalize, {{{name, 192}}, 512, is_plain}).is_quick = is_plain;
  }
  add_case(kAfterNorm, {{{"Q8_0", 4}, {"FP8_BLOCK", 200}, {"F32", 4}, {"FP8_ROW", 37}, {"FP8", 1}}, 384, true});
  add_case(kGated, {.parts = {{"Q4_0", 192}, {"Q5_0", 192}}, .cols = 256, .gating = {Activation::kGelu}});
  for (const auto& [name, bits] : {std::pair{"FP8_BLOCK", 8}, {"NVFP4", 4}}) {
    add_case(kAfterNorm, {{{name, 384}, {"BF16", 32}, {"Q8_0", 32}}, 320}, bits);
    add_case(kGated, {{{name, 192}, {name, 192}}, 256}, bits);
    add_case(kAddNormalize, {{{name, 192}}, 512}, bits);
  }
  add_adapter_slot_cases(cases);
  if (!is_full) return;
  add_case(kToActivation, {{{"BF16", 4096}, {"BF16", 1024}, {"BF16", 1024}}, 4096});
  add_case(kAfterNorm, {{{"NVFP4", 1024}, {"NVFP4", 256}}, 4096, true});
  add_case(kGated, {{{"BF16", 12288}, {"BF16", 12288}}, 4096});
  add_case(kAddNormalize, {{{"BF16", 4096}}, 12288}).across_variants = true;
}

}  // namespace

void add_gemm_cases(Cases& cases, bool is_full) {
  for (const WeightFormat& format : weight_formats()) add_small_gemms(cases, format);
  add_stacked_gemms(cases);
  add_gatings(cases);
  add(cases, {"project", check_unusual}, {{{"BF16", 24}}, 40});
  add(cases, {"project", check_unusual}, {{{"Q8_0", 24}}, 96});
  if (is_full) add_large_gemms(cases);
  add_quantized_inputs(cases, 8, {"FP8", "FP8_ROW", "FP8_BLOCK"});
  if (is_full) add_large_fp8_inputs(cases);
  add_quantized_inputs(cases, 4, {"NVFP4", "NVFP4_PLANES"});
  if (is_full) add_large_nvfp4_inputs(cases);
  add_gemms_with_adapters(cases, is_full);
}

}  // namespace lockstep::check
