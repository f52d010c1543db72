#include "base/scratch_file.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <numeric>

#include "base/error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Scratch : public testing::Test {
 protected:
  Scratch() { fs::create_directories(folder_); }
  ~Scratch() override { fs::remove_all(folder_); }

  const fs::path folder_ = fs::temp_directory_path() / fmt::format("lockstep-scratch-{}", getpid());
};

TEST_F(Scratch, ReadsBackWhatWasAppendedAndShowsNoFile) {
  std::vector<uint8_t> bytes(10000);
  std::iota(bytes.begin(), bytes.end(), 0);
  ScratchFile file(folder_, std::ssize(bytes));
  file.append(std::span(bytes).first(4097));
  file.append(std::span(bytes).subspan(4097));
  std::vector<uint8_t> tail(6000);
  file.read(4000, tail);
  EXPECT_EQ(tail, std::vector(bytes.begin() + 4000, bytes.end()));
  EXPECT_TRUE(fs::is_empty(folder_));
}

TEST_F(Scratch, NamesAFolderThatIsMissingOrTooSmall) {
  require_scratch_room(folder_, 1000);
  EXPECT_THAT([&] { require_scratch_room(folder_, int64_t{1} << 60); },
              ThrowsMessage<Error>(AllOf(HasSubstr(folder_.string()), HasSubstr("is free"), HasSubstr("TMPDIR"))));
  EXPECT_THAT([&] { require_scratch_room(folder_ / "none", 1); }, ThrowsMessage<Error>(HasSubstr("No such file")));
  EXPECT_THAT([&] { ScratchFile(folder_ / "none", 1); }, ThrowsMessage<Error>(HasSubstr("cannot write")));
}

TEST_F(Scratch, AWriteThatFindsNoRoomIsAnErrorAndLeavesNothing) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{4096, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const auto overfill = [&] { ScratchFile(folder_, 8192).append(std::vector<uint8_t>(8192)); };
  const bool failed = testing::Value(overfill, ThrowsMessage<Error>(HasSubstr(folder_.string())));
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(failed);
  EXPECT_TRUE(fs::is_empty(folder_));
}

}  // namespace
}  // namespace lockstep
