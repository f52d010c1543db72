#include "base/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include <string_view>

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
  int64_t limit = 0;
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    // The container's cached files give way; its anonymous memory does not.
    bytes = std::min(bytes, limit - std::max<int64_t>(read_figure("/sys/fs/cgroup/memory.stat", "anon"), 0));
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace lockstep
