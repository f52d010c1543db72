#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace lockstep {

using TokenId = int32_t;

template <class T>
LOCKSTEP_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
LOCKSTEP_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace lockstep
