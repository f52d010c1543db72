#include "backend/cpu/cpu_backend.h"

#include <cpuid.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "backend/common/host_row_transfer.h"
#include "backend/common/validation.h"
#include "backend/cpu/gemm/matrix.h"
#include "backend/cpu/lora/lora.h"
#include "backend/cpu/moe/moe.h"
#include "backend/cpu/operations.h"
#include "backend/cpu/runtime/cache.h"
#include "backend/sleeper.h"
#include "base/host_limits.h"
#include "base/parallel.h"

namespace lockstep {
namespace cpu {
namespace {

constexpr int kMaxThreads = 1024;

bool has_f16c() {
  std::array<unsigned, 4> words{};
  return __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]) != 0 && (words[2] & bit_F16C) != 0;
}

const Kernels& choose_kernels(InstructionSet set) {
  using enum InstructionSet;
  if (set == kBest) set = cpu_supports(kAvx512) ? kAvx512 : (cpu_supports(kAvx2) ? kAvx2 : kPortable);
  if (!cpu_supports(set)) fail("this processor lacks {}", set == kAvx2 ? "AVX2 with FMA" : "AVX-512 with VNNI");
  if (set == kAvx512) return kAvx512Kernels;
  return set == kAvx2 ? kAvx2Kernels : kPortableKernels;
}

std::string processor_name() {
  std::array<unsigned, 13> words{};  // the last one ends the text
  for (size_t part = 0; part < 3; ++part) {
    unsigned* to = &words[4 * part];
    if (__get_cpuid(0x80000002U + part, to, to + 1, to + 2, to + 3) == 0) return "x86-64";
  }
  std::string name = reinterpret_cast<const char*>(words.data());
  name.erase(name.find_last_not_of(' ') + 1);
  return name.erase(0, name.find_first_not_of(' '));
}

// Bytes per second.
double measure_read_speed(Processor processor) {
  constexpr int64_t kPieceBytes = int64_t{2} << 20;
  constexpr int kPasses = 5;
  const int64_t pieces = std::clamp<int64_t>(available_host_bytes() / 4 / kPieceBytes, 32, 512);
  const Mapping memory(pieces * kPieceBytes, PageSize::kHuge);
  const auto piece = [&](int64_t index) { return memory.data() + index * kPieceBytes; };
  processor.pool.for_each(pieces, 1, [&](int64_t index, int) { memset(piece(index), 1, kPieceBytes); });
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    processor.pool.for_each(pieces, 1,
                            [&](int64_t index, int) { processor.kernels.read_all(piece(index), kPieceBytes); });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(memory.bytes()) / elapsed.count());
  }
  return best;
}

int64_t discard(const Resource* resource) {
  if (const auto* cache = dynamic_cast<const CpuCache*>(resource)) return cache->discard();
  std::span<const PackedMatrix> matrices;
  if (const auto* matrix = dynamic_cast<const CpuMatrix*>(resource)) matrices = matrix->parts();
  if (const auto* experts = dynamic_cast<const CpuExperts*>(resource)) matrices = experts->matrices();
  int64_t bytes = 0;
  for (const PackedMatrix& matrix : matrices) bytes += matrix.discard();
  return bytes;
}

class CpuBackend final : public Backend, public Sleeper, public HostRowTransfer {
 public:
  CpuBackend(const Kernels& kernels, int threads) : HostRowTransfer(this), kernels_(kernels), pool_(threads) {}

  BackendInfo info() const override {
    const int threads = pool_.threads();
    return {.name = "cpu",
            .hardware =
                fmt::format("{}, {}, {} thread{}", processor_name(), kernels_.name, threads, threads == 1 ? "" : "s"),
            .numerics = "cpu-1",
            .preferred_step_rows = 240};
  }
  Support supports(const Needs& needs) const override { return support_by_sizes(*this, needs); }

  int64_t free_bytes() const override { return available_host_bytes(); }
  int64_t matrix_bytes(const MatrixSource& source) const override { return CpuMatrix::bytes_for(source); }
  int64_t grouped_bytes(const GroupShape& shape) const override { return CpuGroupedMatrix::bytes_for(shape); }
  int64_t experts_bytes(const ExpertsSource& source) const override { return matrix_bytes({matrices_of(source)}); }
  int64_t adapters_bytes(const AdapterShape& shape) const override { return CpuAdapters::bytes_for(shape); }
  int64_t rows_bytes(RowsKind /*kind*/, int capacity, int width) const override {
    return FloatRows::bytes_for(capacity, width);
  }
  int64_t page_bytes(const CacheShape& shape) const override { return CpuCache::page_bytes(shape); }
  int64_t slot_bytes(const CacheShape& shape) const override { return CpuCache::slot_bytes(shape); }
  int64_t workspace_bytes(const CacheShape& shape, int step_rows) const override {
    return cpu::workspace_bytes(shape, step_rows, pool_.threads());
  }
  int64_t experts_workspace_bytes(const ExpertsSource& source, int step_rows) const override {
    return MoeRunner::scratch_bytes(source, step_rows);
  }
  int64_t adapters_workspace_bytes(const AdapterShape& shape, int step_rows) const override {
    return LoraRunner::scratch_bytes(shape, step_rows);
  }

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    const DefaultArithmetic arithmetic;
    return std::make_unique<CpuMatrix>(source, arena_, pool_);
  }
  std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) override {
    const DefaultArithmetic arithmetic;
    return std::make_unique<CpuGroupedMatrix>(shape, values, arena_, pool_);
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSource& source) override {
    const DefaultArithmetic arithmetic;
    return std::make_unique<CpuExperts>(source, arena_, pool_);
  }
  std::unique_ptr<Vector> make_vector(std::span<const float> values) override {
    return std::make_unique<CpuVector>(values);
  }
  std::unique_ptr<Adapters> make_adapters(const AdapterShape& shape) override {
    return std::make_unique<CpuAdapters>(shape);
  }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) override {
    if (capacity < 0 || width < 1) fail("cannot make {} rows of {} values", capacity, width);
    return std::make_unique<CpuRows>(kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    return std::make_unique<CpuCache>(shape, capacity);
  }

  void refill(Matrix& matrix, const MatrixSource& source) override { repack<CpuMatrix>(matrix, source); }
  void refill(Experts& experts, const ExpertsSource& source) override { repack<CpuExperts>(experts, source); }
  void refill(GroupedMatrix& matrix, std::span<const float> values) override {
    repack<CpuGroupedMatrix>(matrix, values);
  }
  void refill(Vector& vector, std::span<const float> values) override {
    steps_.require_idle();
    static_cast<CpuVector&>(vector).refill(values);
  }
  void refill(Adapters& adapters, int slot, std::span<const LowRankUpdate> updates) override {
    steps_.require_idle();
    const DefaultArithmetic arithmetic;
    static_cast<CpuAdapters&>(adapters).refill(slot, updates, pool_);
  }

  int64_t sleep(Resources /*parked*/, Resources dropped) override {
    steps_.require_idle();
    int64_t bytes = 0;
    for (const Resource* resource : dropped) bytes += discard(resource);
    return bytes;
  }
  void wake(Resources /*resources*/) override {}  // Pages come back when they are touched.

  void launch(const Step& step, int program_id, const StepProgram& program) override {
    const DefaultArithmetic arithmetic;
    steps_.launch(step, program_id, program, *operations_);
  }
  StepResult collect() override { return steps_.collect(); }

  void write_rows(std::span<const float> values, Rows& rows) override {
    const FloatRows to = output(rows, rows.kind, std::ssize(values) / rows.width, rows.width);
    for (int64_t row = 0; row < to.count; ++row) std::copy_n(&values[row * to.width], to.width, to.row(row));
  }
  std::vector<float> read_rows(const Rows& rows) override {
    const FloatRows from = input(rows, rows.kind);
    std::vector<float> values(from.count * from.width);
    for (int64_t row = 0; row < from.count; ++row) std::copy_n(from.row(row), from.width, &values[row * from.width]);
    return values;
  }
  double measure_read_ceiling() override { return measure_read_speed(processor_); }
  void start_profile() override { profile_.start(); }
  std::vector<OperationTime> finish_profile() override { return profile_.finish(); }

 private:
  template <class Packed, class Source>
  void repack(Resource& resource, const Source& source) {
    steps_.require_idle();
    const DefaultArithmetic arithmetic;
    static_cast<Packed&>(resource).refill(source, pool_);
  }

  const Kernels& kernels_;
  Lookahead lookahead_;  // outlives the workers, which read it
  ThreadPool pool_;
  const Processor processor_{kernels_, pool_};
  Arena arena_;
  Profile profile_;
  HostSteps steps_;
  std::unique_ptr<Operations> operations_ = make_operations(processor_, steps_, profile_, lookahead_);
};

}  // namespace
}  // namespace cpu

bool cpu_supports(InstructionSet set) {
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && cpu::has_f16c();
  if (set == InstructionSet::kAvx2) return has_avx2;
  if (set != InstructionSet::kAvx512) return true;
  return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options) {
  if (options.threads > cpu::kMaxThreads) {
    fail<UsageError>("{} threads were asked for; the limit is {}", options.threads, cpu::kMaxThreads);
  }
  return std::make_unique<cpu::CpuBackend>(cpu::choose_kernels(options.instruction_set),
                                           options.threads > 0 ? options.threads : available_cores());
}

}  // namespace lockstep
