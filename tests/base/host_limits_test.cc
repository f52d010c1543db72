#include "base/host_limits.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "base/files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVersion2 =
    "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n";

class Cgroup : public testing::Test {
 protected:
  ~Cgroup() override { fs::remove_all(root_); }

  void place(std::string_view groups, std::string_view mounts) const {
    write("proc/self/cgroup", groups);
    write("proc/self/mountinfo", mounts);
  }
  void set(const fs::path& file, std::string_view text) const { write("sys/fs/cgroup" / file, text); }

  const fs::path root_ = fs::temp_directory_path() / fmt::format("lockstep-cgroup-{}", getpid());

 private:
  void write(const fs::path& file, std::string_view text) const {
    fs::create_directories((root_ / file).parent_path());
    write_file(root_ / file, text);
  }
};

TEST_F(Cgroup, NothingIsLimitedWithoutGroupsOrWithMax) {
  EXPECT_EQ(cgroup_free_bytes(root_), std::nullopt);
  place("0::/user.slice\n", kVersion2);
  set("user.slice/memory.max", "max\n");
  set("user.slice/cpu.max", "max 100000\n");
  set("other.slice/memory.max", "1000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), std::nullopt);
  EXPECT_EQ(cgroup_cores(root_), std::nullopt);
}

TEST_F(Cgroup, AContainerSeesItsOwnGroupAtTheTop) {
  place("0::/\n", kVersion2);
  set("memory.max", "8000\n");
  set("memory.stat", "anon 1000\nfile 6000\nshmem 500\n");
  set("cpu.max", "250000 100000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 6500);
  EXPECT_EQ(cgroup_cores(root_), 3);
}

TEST_F(Cgroup, ASystemdUnitIsBoundByItselfAndByItsSlice) {
  place("0::/system.slice/lock:step.service\n", kVersion2);
  set("system.slice/lock:step.service/memory.max", "8000\n");
  set("system.slice/lock:step.service/cpu.max", "400000 100000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 8000);
  EXPECT_EQ(cgroup_cores(root_), 4);

  set("system.slice/lock:step.service/memory.high", "7000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 7000);

  // The slice's limit is the larger, but other units have taken most of it.
  set("system.slice/memory.max", "20000\n");
  set("system.slice/memory.stat", "anon 18000\n");
  set("system.slice/cpu.max", "10000 50000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 2000);
  EXPECT_EQ(cgroup_cores(root_), 1);

  set("system.slice/memory.stat", "anon 21000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 0);
}

TEST_F(Cgroup, ASlurmTaskIsBoundByItsJobUnderVersion1) {
  place("7:cpuset:/elsewhere\n5:memory:/slurm/job_7/step_0/task_0\n3:cpu,cpuacct:/slurm/job_7\n0::/\n",
        "30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "33 25 0:29 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
        "34 25 0:30 / /sys/fs/cgroup/cpu,cpuacct rw shared:14 - cgroup cgroup rw,cpu,cpuacct\n"
        "35 25 0:31 / /sys/fs/cgroup/memory rw shared:15 - cgroup cgroup rw,memory\n");
  set("memory/slurm/job_7/step_0/task_0/memory.limit_in_bytes", "9223372036854771712\n");
  set("cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us", "-1\n");
  set("cpu,cpuacct/slurm/job_7/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), std::nullopt);
  EXPECT_EQ(cgroup_cores(root_), std::nullopt);

  set("memory/slurm/job_7/memory.limit_in_bytes", "9000\n");
  set("memory/slurm/job_7/memory.stat", "rss 0\nshmem 0\ntotal_cache 5000\ntotal_rss 2000\ntotal_shmem 100\n");
  set("cpu,cpuacct/slurm/cpu.cfs_quota_us", "200000\n");
  set("cpu,cpuacct/slurm/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 6900);
  EXPECT_EQ(cgroup_cores(root_), 2);
}

TEST_F(Cgroup, AMountMayShowOnlyASubtree) {
  place("5:memory:/machine\\x2da/docker/1f/inner\n",
        "35 25 0:31 /machine\\134x2da/docker/1f /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "36 25 0:31 /other /sys/fs/cgroup/other ro - cgroup cgroup rw,memory\n");
  set("other/memory.limit_in_bytes", "1\n");
  set("memory/memory.limit_in_bytes", "9000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 9000);
  set("memory/inner/memory.limit_in_bytes", "4000\n");
  EXPECT_EQ(cgroup_free_bytes(root_), 4000);
}

}  // namespace
}  // namespace lockstep
