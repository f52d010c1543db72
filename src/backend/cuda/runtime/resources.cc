#include "backend/cuda/runtime/resources.h"

#include "backend/common/validation.h"
#include "backend/cuda/attention/plan.h"
#include "backend/cuda/delta/plan.h"
#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/indexed/plan.h"
#include "backend/cuda/mla/plan.h"
#include "backend/cuda/streams/host_lookups.h"

namespace lockstep::cuda {
namespace {

// A ready scale for each row, then the sums of squares of as many rows as a fused GEMV takes, aligned for
// loads of four.
int64_t scale_bytes(RowsKind kind, int capacity, int width) {
  if (kind != RowsKind::kNormalized) return 0;
  return (round_up(capacity, 4) + int64_t{kGemvTokens} * ceil_div(width, kNormGroup)) * int64_t{sizeof(float)};
}

template <class Shape, class Bytes>
void add_layers(DeviceCache::Pool& pool, const std::vector<Shape>& layers, Bytes bytes) {
  constexpr int64_t kLineBytes = 128;
  for (const Shape& layer : layers) {
    check_shape(layer);
    pool.layer_offsets.push_back(pool.entry_bytes);
    pool.entry_bytes += round_up<int64_t>(bytes(layer), kLineBytes);
  }
}

DeviceCache::Pool page_layout(const CacheShape& shape) {
  validate(shape);
  DeviceCache::Pool pool{.noun = "page"};
  add_layers(pool, shape.attention_layers, [&](const auto& layer) { return paged_bytes(layer, shape.kv_type); });
  add_layers(pool, shape.latent_layers, [](const auto& layer) { return layer_bytes(layer); });
  add_layers(pool, shape.indexed_layers, [](const auto& layer) { return layer_bytes(layer); });
  return pool;
}

DeviceCache::Pool slot_layout(const CacheShape& shape) {
  validate(shape);
  DeviceCache::Pool pool{.noun = "slot"};
  add_layers(pool, shape.delta_layers, [](const auto& layer) { return layer_bytes(layer); });
  add_layers(pool, shape.attention_layers, [&](const auto& layer) { return ring_bytes(layer, shape.kv_type); });
  add_layers(pool, shape.ngram_layers, [](const auto& layer) { return layer_bytes(layer); });
  return pool;
}

}  // namespace

const float* values_of(const Vector* vector, int64_t size) {
  if (vector == nullptr) fail("an operation lacks a vector of {} weights", size);
  const Buffer& values = static_cast<const DeviceVector*>(vector)->values;
  if (values.bytes() != size * 4) fail("{} weights cannot serve where {} are needed", values.bytes() / 4, size);
  return values.as<float>();
}

DeviceRows::DeviceRows(Gpu& gpu, RowsKind kind, int capacity, int width)
    : Rows(kind, capacity, width),
      dependency_(gpu),
      values_(gpu.allocate(bytes_for(kind, capacity, width) - scale_bytes(kind, capacity, width))),
      scales_(gpu.allocate(scale_bytes(kind, capacity, width))) {}

int64_t DeviceRows::bytes_for(RowsKind kind, int capacity, int width) {
  return int64_t{capacity} * stride_for(width) * (kind == RowsKind::kFloat ? 4 : 2) +
         scale_bytes(kind, capacity, width);
}

float* DeviceRows::floats() const {
  require_kind(*this, RowsKind::kFloat);
  return values_.as<float>();
}

Bf16* DeviceRows::activations() const {
  require_kind(*this, RowsKind::kActivation);
  return values_.as<Bf16>();
}

Bf16* DeviceRows::normalized() const {
  require_kind(*this, RowsKind::kNormalized);
  return values_.as<Bf16>();
}

Bf16* DeviceRows::gemm_input() const {
  refuse_kind(*this, RowsKind::kFloat);
  return values_.as<Bf16>();
}

void check_rows(const Rows& rows, int count, int width) {
  if (rows.count != count || rows.width != width) {
    fail("an operation needs {} rows of {} values, not {} of {}", count, width, rows.count, rows.width);
  }
}

DeviceCache::DeviceCache(Gpu& gpu, CacheShape shape, const CacheCapacity& capacity)
    : gpu_(gpu), dependency_(gpu), shape_(std::move(shape)), pages_(page_layout(shape_)), slots_(slot_layout(shape_)) {
  pages_.count = capacity.pages;
  pages_.host_count = capacity.host_pages;
  slots_.count = capacity.slots;
  slots_.host_count = capacity.host_slots;
  // Attention relies on the zeros: a page or ring must never hold a value that is not finite.
  for (Pool* pool : {&pages_, &slots_}) {
    pool->device = gpu.allocate(pool->count * pool->entry_bytes);
    // Pinning is slow, and later it would hold up running sequences.
    pool->host = Buffer::pinned(pool->host_count * pool->entry_bytes);
  }
  if (pages_.host.bytes() + slots_.host.bytes() > 0) host_copies_.emplace(gpu);
}

DeviceCache::~DeviceCache() {
  const DeviceScope scope(gpu_.device());
  cudaStreamSynchronize(gpu_.stream());
}

int64_t DeviceCache::page_bytes(const CacheShape& shape) { return page_layout(shape).entry_bytes; }
int64_t DeviceCache::slot_bytes(const CacheShape& shape) { return slot_layout(shape).entry_bytes; }

uint8_t* DeviceCache::attention_layer(int index) const {
  if (shape_.attention_layers.at(index).window == 0) return pages_.layer(index);
  return slots_.layer(static_cast<int>(shape_.delta_layers.size()) + index);
}

uint8_t* DeviceCache::entry(Pool& pool, int index) {
  if (index < 0 || index >= pool.count + pool.host_count) {
    fail("there is no {} {} in a cache of {}", pool.noun, index, pool.count + pool.host_count);
  }
  if (index < pool.count) return pool.device.as() + index * pool.entry_bytes;
  return pool.host.as() + (index - pool.count) * pool.entry_bytes;
}

void DeviceCache::copy(Pool& pool, int from, int to) {
  const DeviceScope scope(gpu_.device());
  if (pool.entry_bytes == 0 || from == to) return;
  const std::span source(entry(pool, from), pool.entry_bytes);
  const std::span target(entry(pool, to), pool.entry_bytes);
  if (host_copies_) {
    if (from < pool.count && to >= pool.count) return host_copies_->start(target, source.data());
    host_copies_->await(source);
    host_copies_->await(target);
  }
  gpu_.copy(target.data(), source.data(), pool.entry_bytes);
}

uint8_t* DeviceCache::settled_entry(CacheUnit unit, int index, size_t bytes) {
  Pool& pool = unit == CacheUnit::kPage ? pages_ : slots_;
  if (static_cast<int64_t>(bytes) != pool.entry_bytes) {
    fail("a {} has {} bytes, not {}", pool.noun, pool.entry_bytes, bytes);
  }
  uint8_t* memory = entry(pool, index);
  if (host_copies_) host_copies_->await({memory, bytes});
  return memory;
}

std::shared_ptr<uint8_t> DeviceCache::staging_memory(int64_t bytes) {
  const DeviceScope scope(gpu_.device());
  const auto buffer = std::make_shared<Buffer>(Buffer::pinned(bytes));
  return {buffer, buffer->as()};
}

void DeviceCache::read(CacheUnit unit, int index, std::span<uint8_t> to) {
  const DeviceScope scope(gpu_.device());
  gpu_.copy(to.data(), settled_entry(unit, index, to.size()), std::ssize(to));
  gpu_.synchronize();
}

void DeviceCache::write(CacheUnit unit, int index, std::span<const uint8_t> from) {
  const DeviceScope scope(gpu_.device());
  gpu_.copy(settled_entry(unit, index, from.size()), from.data(), std::ssize(from));
  gpu_.synchronize();
}

}  // namespace lockstep::cuda
