#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "check/check.h"
#include "check/harness/compare.h"
#include "check/harness/oracle.h"
#include "check/harness/precision.h"
#include "check/harness/weights.h"

namespace lockstep::check {

inline constexpr float kEpsilon = 1e-6F;  // of every norm

// A norm's weights on the host and on the back end.
struct NormWeights {
  Norm norm() const { return {vector.get(), kEpsilon}; }
  Table apply(Table rows) const;  // by the oracle

  std::vector<float> values;
  std::unique_ptr<Vector> vector;
};

// A layer's vectors on a back end, with their values.
class Vectors {
 public:
  // Null if there are no values.
  const Vector* add(Backend& backend, std::vector<float> values);
  // Takes the values of another layer of the same shape.
  void refill(Backend& backend, const Vectors& other);

 private:
  std::vector<NormWeights> all_;
};

// A step of `rows` tokens in one sequence, for operations that touch no cache.
Step plain_step(int rows);

// What one case works with: a back end, its own random numbers, and a place for what it finds.
class Tester {
 public:
  Tester(Backend& backend, CheckSize size, uint64_t seed, CaseResult& result, int activation_bits = 16);

  std::unique_ptr<Rows> rows_from(RowsKind kind, const Table& table);
  std::unique_ptr<Rows> random_rows(RowsKind kind, int count, int width);
  NormWeights make_norm(int size);
  // Fills the first `count` rows with NaN.
  void poison(Rows& rows, int count);
  StepResult run(const Step& step, const StepProgram& program);
  // Throws unless there are `count` rows.
  Table read(const Rows& rows, int count);
  // Asks about a model with an ordinary hidden size and vocabulary, unless `needs` has its own.
  Support support(Needs needs) const;
  // Whether the case can go on. A back end may refuse an unusual shape, which skips the case, but no other.
  bool is_supported(const Needs& needs, bool is_unusual = false);

  // Returns whether `action` threw an Error.
  bool expect_error(const std::string& what, const std::function<void()>& action);
  // The program must throw an Error, and leave these rows as they are.
  void expect_refusal(const std::string& what, const Step& step, const std::vector<const Rows*>& rows,
                      const StepProgram& program);
  void expect(const std::string& rule, const BitComparison& comparison);
  void expect(const std::string& rule, const ErrorComparison& comparison);
  void expect_same(const std::string& rule, const Table& got, const Table& expected);
  void expect_close(const std::string& rule, const Table& got, const Table& expected, double limit);
  void report(const std::string& rule, const std::string& finding);
  void skip(std::string reason) { result_.skipped = std::move(reason); }

  Backend& backend;
  const Precision precision;
  const bool is_full;
  const bool is_quick;
  Random random;
  std::vector<Table>* recording = nullptr;  // when set, receives everything that is read

 private:
  CaseResult& result_;
};

struct Case {
  std::string name;
  std::function<void(Tester&)> body;
  bool across_variants = false;  // also run with other thread counts, instruction sets or grids
  bool is_quick = false;         // also belongs to the quick size
  int activation_bits = 16;      // with fewer, only a GPU runs it
};

using Cases = std::vector<Case>;

void add_weight_cases(Cases& cases);
void add_gemm_cases(Cases& cases, bool is_full);
void add_step_cases(Cases& cases);
void add_attention_cases(Cases& cases, bool is_full);
void add_shared_attention_cases(Cases& cases, bool is_full);
void add_embedding_cases(Cases& cases, bool is_full);
void add_delta_cases(Cases& cases, bool is_full);
void add_delta_scan_cases(Cases& cases, bool is_full);
void add_mla_cases(Cases& cases, bool is_full);
void add_indexer_cases(Cases& cases, bool is_full);
void add_residual_cases(Cases& cases, bool is_full);
void add_indexed_attention_cases(Cases& cases, bool is_full);
void add_stream_cases(Cases& cases, bool is_full);
void add_sampling_cases(Cases& cases, bool is_full);
void add_program_cases(Cases& cases);
void add_moe_cases(Cases& cases, bool is_full);
void add_vision_cases(Cases& cases, bool is_full);
void add_refusal_cases(Cases& cases);

}  // namespace lockstep::check
