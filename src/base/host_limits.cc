#include "base/host_limits.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <unistd.h>
#include "base/integers.h"
#include "base/strings.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Version 1 spells "no limit" as a number near 2^63.
constexpr int64_t kUnlimited = int64_t{1} << 62;

// mountinfo writes spaces and backslashes, which systemd's unit names have, as \040 and \134.
std::string unescape_octal(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\' && i + 3 < text.size()) {
      plain += static_cast<char>((text[i + 1] - '0') * 64 + (text[i + 2] - '0') * 8 + (text[i + 3] - '0'));
      i += 3;
    } else {
      plain += text[i];
    }
  }
  return plain;
}

// From the lines "ID:CONTROLLERS:PATH". Version 2's line has no controllers, so it is the one for "".
std::optional<fs::path> own_group(const fs::path& root, std::string_view controller) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string_view> fields = split(line, ':');
    if (fields.size() < 3 || !is_listed(controller, fields[1], ',')) continue;
    return line.substr(fields[0].size() + fields[1].size() + 2);
  }
  return std::nullopt;
}

// The folders of this process's group and its ancestors, in every mount that may have `controller`.
std::vector<fs::path> group_folders(const fs::path& root, std::string_view controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE TOP MOUNT_POINT ... - TYPE SOURCE OPTIONS, where TOP is the group that the mount point shows.
    const std::vector<std::string_view> fields = split(line, ' ');
    if (fields.size() < 10) continue;
    const std::string_view type = fields[fields.size() - 3];
    if (type != "cgroup2" && !(type == "cgroup" && is_listed(controller, fields.back(), ','))) continue;
    const std::optional<fs::path> group = own_group(root, type == "cgroup2" ? "" : controller);
    if (!group) continue;
    const fs::path below = group->lexically_relative(unescape_octal(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / fs::path(unescape_octal(fields[4])).relative_path());
    for (const fs::path& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

// The number that the file starts with. Files that are absent, or say "max" or -1, set no limit.
std::optional<int64_t> read_limit(const fs::path& path) {
  int64_t limit = 0;
  if (std::ifstream(path) >> limit && limit >= 0 && limit < kUnlimited) return limit;
  return std::nullopt;
}

// From a file of lines that start with a name and a number.
std::map<std::string, int64_t> read_figures(const fs::path& path) {
  std::map<std::string, int64_t> figures;
  std::ifstream file(path);
  for (std::string name, unit; file >> name && file >> figures[name];) std::getline(file, unit);
  return figures;
}

// What the group and its descendants hold that only swapping could free.
int64_t pinned_bytes(const fs::path& folder) {
  auto figures = read_figures(folder / "memory.stat");
  return figures.contains("total_rss") ? figures["total_rss"] + figures["total_shmem"]
                                       : figures["anon"] + figures["shmem"];
}

void tighten(std::optional<int64_t>& tightest, int64_t limit) { tightest = std::min(tightest.value_or(limit), limit); }

}  // namespace

std::optional<int64_t> cgroup_free_bytes(const fs::path& root) {
  std::optional<int64_t> bytes;
  for (const fs::path& folder : group_folders(root, "memory")) {
    // Above memory.high the kernel does not kill, but it slows the group to a crawl.
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (const auto limit = read_limit(folder / name))
        tighten(bytes, std::max<int64_t>(*limit - pinned_bytes(folder), 0));
    }
  }
  return bytes;
}

std::optional<int64_t> cgroup_cores(const fs::path& root) {
  std::optional<int64_t> cores;
  for (const fs::path& folder : group_folders(root, "cpu")) {
    int64_t quota = read_limit(folder / "cpu.cfs_quota_us").value_or(0);
    int64_t period = read_limit(folder / "cpu.cfs_period_us").value_or(0);
    std::ifstream(folder / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) tighten(cores, ceil_div(quota, period));
  }
  return cores;
}

int64_t available_host_bytes() {
  auto figures = read_figures("/proc/meminfo");
  const int64_t bytes = figures.contains("MemAvailable:") ? figures["MemAvailable:"] * 1024
                                                          : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(bytes, cgroup_free_bytes().value_or(bytes));
}

}  // namespace lockstep
