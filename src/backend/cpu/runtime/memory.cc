#include "backend/cpu/runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "backend/cpu/gemm/layout.h"
#include "base/error.h"
#include "base/integers.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

}  // namespace

Mapping::Mapping(int64_t bytes, PageSize page_size) : bytes_(bytes) {
  if (bytes == 0) return;
  const bool huge = page_size == PageSize::kHuge && bytes >= kHugePage;
  const int64_t length = bytes + (huge ? kHugePage : 0);
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) fail("cannot allocate {} MiB of memory", ceil_div(bytes, int64_t{1} << 20));
  owner_ = std::shared_ptr<void>(base, [length](void* memory) { munmap(memory, length); });
  start_ = base;
  if (!huge) return;
  size_t space = length;
  std::align(kHugePage, bytes, start_, space);
  madvise(start_, bytes, MADV_HUGEPAGE);
}

int64_t Mapping::discard() const {
  const int64_t page = sysconf(_SC_PAGESIZE);
  void* first = start_;
  size_t space = bytes_;
  if (std::align(page, page, first, space) == nullptr) return 0;
  std::vector<unsigned char> states(space / page);
  mincore(first, states.size() * page, states.data());
  madvise(first, states.size() * page, MADV_DONTNEED);
  return std::ranges::count_if(states, [](unsigned char state) { return (state & 1) != 0; }) * page;
}

Mapping Arena::take(int64_t bytes) {
  if (used_ + bytes > chunk_.bytes()) {
    chunk_ = Mapping(std::max(bytes, chunk_bytes_), PageSize::kHuge);
    used_ = 0;
  }
  Mapping piece = chunk_;
  piece.start_ = chunk_.data() + used_;
  piece.bytes_ = bytes;
  used_ += round_up(bytes, kCacheLine);
  return piece;
}

}  // namespace lockstep::cpu
