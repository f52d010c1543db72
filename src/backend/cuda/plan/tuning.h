#pragma once
// Scratch file for tuning runs; never committed.
#include <cstdlib>
#include <string>
inline int tuning(const char* name, int fallback) {
  const char* value = std::getenv((std::string("LS_") + name).c_str());
  return value ? std::atoi(value) : fallback;
}
