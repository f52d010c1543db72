// What every operation that mixes tokens checks before it launches.
#pragma once

#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

template <class Shape>
const Shape& checked_layer(const std::vector<Shape>& layers, int index) {
  if (index < 0 || index >= std::ssize(layers)) fail("the cache has no layer {} of this kind", index);
  return layers[index];
}

inline void check_token_rows(const StepRunner& runner, const Rows& rows, int width) {
  const auto tokens = std::ssize(runner.step().tokens);
  if (rows.width != width || rows.count != tokens) {
    fail("a layer needs {} rows of {} values, not {} of {}", tokens, width, rows.count, rows.width);
  }
}

inline void check_limit(int limit, const DeviceCache::Pool& pool) {
  if (limit > pool.count) fail("a step names a {} outside a cache of {}", pool.noun, pool.count);
}

inline void require_pages(StepRunner& runner, const DeviceCache& cache) {
  runner.require([&runner, &cache] {
    if (!runner.descriptor().has_pages) fail("a step lists too few pages for one of its sequences");
    check_limit(runner.descriptor().page_limit, cache.pages());
  });
}

inline void require_slots(StepRunner& runner, const DeviceCache& cache) {
  runner.require([&runner, &cache] { check_limit(runner.descriptor().slot_limit, cache.slots()); });
}

}  // namespace lockstep::cuda
