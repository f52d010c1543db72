#include "backend/cpu/gemm/lookahead.h"

namespace lockstep::cpu {
namespace {

// For each thread: more than it can read between two loops, and well within its L2 cache.
constexpr size_t kReadAheadBytes = size_t{256} << 10;

// With few tokens, a GEMM's items are its panels.
ReadAhead first_panels(std::span<const Gemm> gemms, const ThreadPool& pool) {
  int64_t items = 0;
  for (const Gemm& gemm : gemms) items += gemm.matrix->panels();
  ReadAhead memory(pool.threads());
  for (int thread = 0; thread < pool.threads(); ++thread) {
    size_t room = kReadAheadBytes;
    for (int64_t item = pool.first_item(items, thread); room > 0 && item < pool.first_item(items, thread + 1); ++item) {
      int64_t panel = item;
      const Gemm* gemm = gemms.data();
      for (; panel >= gemm->matrix->panels(); ++gemm) panel -= gemm->matrix->panels();
      for (const PackedMatrix* matrix : {gemm->matrix, gemm->up}) {
        if (matrix == nullptr) continue;
        const size_t bytes = std::min<size_t>(matrix->panel(panel + 1) - matrix->panel(panel), room);
        memory[thread].emplace_back(matrix->panel(panel), bytes);
        room -= bytes;
      }
    }
  }
  return memory;
}

}  // namespace

const ReadAhead* Lookahead::advance(std::span<const Gemm> gemms, const ThreadPool& pool) {
  Entry& entry = entries_[gemms.front().matrix->panel(0)];
  if (entry.memory.empty()) entry.memory = first_panels(gemms, pool);
  if (latest_ != nullptr) latest_->next = &entry;
  latest_ = &entry;
  return entry.next == nullptr ? nullptr : &entry.next->memory;
}

}  // namespace lockstep::cpu
