// What the files that define the C functions share.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <new>
#include <optional>
#include <stdexcept>

#include "library/c_views.h"
#include "lockstep/llm.h"
#include "lockstep/lockstep.h"

struct lockstep_llm {
  lockstep::Llm llm;
};

struct lockstep_job {
  lockstep::Job job;
  std::optional<lockstep::Output> piece;
  const lockstep::JobResult* result = nullptr;  // unless a piece has been asked for since
  std::optional<lockstep::CViews> views;
  lockstep_output piece_view;
  lockstep_result result_view;
};

namespace lockstep {

void set_last_error(const char* message);

// No exception may cross into C.
template <class Action>
lockstep_status guarded(std::initializer_list<const void*> pointers, Action action) {
  try {
    for (const void* pointer : pointers) {
      if (pointer == nullptr) throw std::invalid_argument("a required argument is NULL");
    }
    return action();
  } catch (const std::invalid_argument& error) {
    set_last_error(error.what());
    return LOCKSTEP_INVALID;
  } catch (const std::exception& error) {
    set_last_error(error.what());
    return LOCKSTEP_FAILED;
  }
}

// A copy for lockstep_free(), with a zero after its last item.
template <class Items>
auto* copy_for_c(const Items& items) {
  using Item = typename Items::value_type;
  auto* copy = static_cast<Item*>(std::calloc(items.size() + 1, sizeof(Item)));
  if (copy == nullptr) throw std::bad_alloc();
  std::copy(items.begin(), items.end(), copy);
  return copy;
}

}  // namespace lockstep
