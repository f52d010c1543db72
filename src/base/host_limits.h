#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace lockstep {

// Limits that a container, a systemd unit or a Slurm job puts on this process through cgroup v1 or v2: the tightest
// among its own group and all the ancestors that it can see, or nothing. /proc and /sys are looked for in `root`.

// The bytes that the groups can still take. The page cache can be reclaimed, so it counts as free.
std::optional<int64_t> cgroup_free_bytes(const std::filesystem::path& root = "/");

// The CPU quota in cores, rounded up.
std::optional<int64_t> cgroup_cores(const std::filesystem::path& root = "/");

// What this process can still take without swapping, counting its container's limit.
int64_t available_host_bytes();

}  // namespace lockstep
