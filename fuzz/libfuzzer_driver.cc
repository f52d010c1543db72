#include "base/error.h"
#include "base/log.h"
#include "fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::set_log_level(lockstep::LogLevel::kError);
  try {
    lockstep::fuzz({reinterpret_cast<const char*>(data), size});
  } catch (const lockstep::Error&) {
    // A refusal is a right answer.
  }
  return 0;
}
