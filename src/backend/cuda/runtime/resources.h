// The back end's rows, vectors and cache.
#pragma once

#include <optional>
#include <vector>

#include "backend/cuda/runtime/gpu.h"
#include "backend/cuda/runtime/host_copies.h"
#include "backend/resources.h"
#include "base/error.h"

namespace lockstep::cuda {

// A recorded graph holds raw pointers. Any resource has one of these, so that making or freeing it drops the graphs.
class GraphDependency {
 public:
  explicit GraphDependency(Gpu& gpu) : gpu_(gpu) { gpu_.invalidate_graphs(); }
  GraphDependency(const GraphDependency&) = delete;
  GraphDependency& operator=(const GraphDependency&) = delete;
  ~GraphDependency() { gpu_.invalidate_graphs(); }

 private:
  Gpu& gpu_;
};

struct DeviceVector final : Vector {
  DeviceVector(Gpu& gpu, std::span<const float> floats)
      : dependency(gpu), values(Buffer::on_device(std::ssize(floats) * 4)) {
    gpu.copy(values.as(), floats.data(), values.bytes());
  }

  GraphDependency dependency;
  Buffer values;
};

// Fails unless the vector has `size` values.
const float* values_of(const Vector* vector, int64_t size);
inline NormArgs norm_args(const Norm& norm, int width) { return {values_of(norm.weight, width), norm.epsilon}; }

// Activations and normalised rows are BF16. Rows are padded to a multiple of 64 values.
class DeviceRows final : public Rows {
 public:
  DeviceRows(Gpu& gpu, RowsKind kind, int capacity, int width);
  static int stride_for(int width) { return round_up(width, kTileCols); }
  static int64_t bytes_for(RowsKind kind, int capacity, int width);

  int stride() const { return stride_for(width); }
  // These fail on rows of another kind.
  float* floats() const;
  Bf16* activations() const;
  Bf16* normalized() const;
  Bf16* gemm_input() const;  // activations or normalised rows
  float* ready_scales() const { return scales_.as<float>(); }
  float* square_sums() const { return scales_.as<float>() + round_up(capacity, 4); }

  const Buffer& memory() const { return values_; }

  TokenScales token_scales;

 private:
  GraphDependency dependency_;
  Buffer values_;
  Buffer scales_;
};

void check_rows(const Rows& rows, int count, int width);

inline const DeviceRows& device_rows(const Rows& rows) { return static_cast<const DeviceRows&>(rows); }
inline DeviceRows& device_rows(Rows& rows) { return static_cast<DeviceRows&>(rows); }

class DeviceCache final : public Cache {
 public:
  DeviceCache(Gpu& gpu, CacheShape shape, const CacheCapacity& capacity);
  ~DeviceCache() override;
  static int64_t page_bytes(const CacheShape& shape);
  static int64_t slot_bytes(const CacheShape& shape);

  void copy_page(int from, int to) override { copy(pages_, from, to); }
  void copy_slot(int from, int to) override { copy(slots_, from, to); }
  // Cache folders hold these bytes: raise the number with any change to how a kernel arranges them.
  std::string layout() const override { return "cuda-1"; }
  void read(CacheUnit unit, int index, std::span<uint8_t> to) override;
  void write(CacheUnit unit, int index, std::span<const uint8_t> from) override;
  std::shared_ptr<uint8_t> staging_memory(int64_t bytes) override;

  // Equal-sized entries, each one run of bytes with a part for every layer, so that a copy is a single transfer.
  struct Pool {
    const char* noun = nullptr;
    int64_t entry_bytes = 0;
    int count = 0;
    int host_count = 0;
    std::vector<int64_t> layer_offsets;
    Buffer device;
    Buffer host;

    uint8_t* layer(int index) const { return device.as() + layer_offsets.at(index); }
  };

  const CacheShape& shape() const { return shape_; }
  const Pool& pages() const { return pages_; }
  const Pool& slots() const { return slots_; }
  // An attention layer's part of page 0 or, with a window, of slot 0. A page is [attention layers | latent layers], and
  // a slot is [delta layers | attention layers]. An attention layer takes room in only one of the two.
  uint8_t* attention_layer(int index) const;
  // A latent layer's part of page 0.
  uint8_t* latent_layer(int index) const {
    return pages_.layer(static_cast<int>(shape_.attention_layers.size()) + index);
  }
  // These come last in a page and in a slot.
  uint8_t* indexed_layer(int index) const {
    return latent_layer(static_cast<int>(shape_.latent_layers.size()) + index);
  }
  uint8_t* ngram_layer(int index) const {
    return slots_.layer(static_cast<int>(shape_.delta_layers.size() + shape_.attention_layers.size()) + index);
  }

 private:
  static uint8_t* entry(Pool& pool, int index);
  void copy(Pool& pool, int from, int to);
  uint8_t* settled_entry(CacheUnit unit, int index, size_t bytes);

  Gpu& gpu_;
  GraphDependency dependency_;
  CacheShape shape_;
  Pool pages_;
  Pool slots_;
  std::optional<HostCopies> host_copies_;  // last, so that it ends before the pools are freed
};

inline const DeviceCache& device_cache(const Cache& cache) { return static_cast<const DeviceCache&>(cache); }

template <class Shape>
const Shape& checked_layer(const std::vector<Shape>& layers, int index) {
  if (index < 0 || index >= std::ssize(layers)) fail("the cache has no layer {} of this kind", index);
  return layers[index];
}

}  // namespace lockstep::cuda
