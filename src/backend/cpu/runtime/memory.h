#pragma once

#include <cstdint>
#include <memory>

namespace lockstep::cpu {

enum class PageSize : uint8_t { kSmall, kHuge };

// Zeroed memory that becomes resident only where it is touched.
class Mapping {
 public:
  Mapping() = default;
  Mapping(int64_t bytes, PageSize page_size);

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(start_);
  }
  int64_t bytes() const { return bytes_; }
  // Gives back the pages that lie wholly inside, which then read as zeros. Returns how many bytes were resident.
  int64_t discard() const;

 private:
  std::shared_ptr<void> owner_;
  void* start_ = nullptr;
  int64_t bytes_ = 0;

  friend class Arena;
};

// Hands out adjoining pieces, so that small matrices share huge pages. A chunk lives as long as any of its pieces.
class Arena {
 public:
  explicit Arena(int64_t chunk_bytes = int64_t{256} << 20) : chunk_bytes_(chunk_bytes) {}

  Mapping take(int64_t bytes);

 private:
  int64_t chunk_bytes_;
  Mapping chunk_;
  int64_t used_ = 0;
};

// Working memory that grows to the largest request. Its contents do not survive growth.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const auto bytes = static_cast<int64_t>(count * sizeof(T));
    if (bytes > mapping_.bytes()) mapping_ = Mapping(2 * bytes, PageSize::kSmall);
    return mapping_.data<T>();
  }

 private:
  Mapping mapping_;
};

}  // namespace lockstep::cpu
