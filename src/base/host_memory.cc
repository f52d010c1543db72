#include "base/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include <string_view>

#include "base/cgroup.h"

namespace lockstep {
namespace {

// The number after `key` in a file of "key number" lines, or -1.
int64_t read_figure(const char* path, std::string_view key) {
  std::ifstream file(path);
  std::string name;
  int64_t value = 0;
  while (file >> name >> value) {
    if (name == key) return value;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return -1;
}

}  // namespace

int64_t available_host_bytes() {
  int64_t bytes = read_figure("/proc/meminfo", "MemAvailable:") * 1024;
  if (bytes < 0) bytes = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(bytes, cgroup_free_bytes().value_or(bytes));
}

}  // namespace lockstep
