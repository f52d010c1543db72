// Runs a fuzz target as a quick, repeatable test: on its seeds, then on seeded mutations of them.

#include <algorithm>
#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "formats/random_blocks.h"
#include "fuzz.h"

namespace lockstep {
namespace {

class Mutator {
 public:
  explicit Mutator(const std::vector<std::string>& seeds) : seeds_(seeds) {}

  std::string next() {
    std::string input = any_seed();
    for (size_t changes = 1 + below(3); changes > 0 && !input.empty(); --changes) change(input);
    return input;
  }

 private:
  size_t below(size_t bound) { return random_.next() % bound; }
  const std::string& any_seed() { return seeds_[below(seeds_.size())]; }

  void change(std::string& input) {
    constexpr std::array<int64_t, 8> kEdgeNumbers = {0, 1, -1, 255, 65536, INT32_MAX, int64_t{1} << 32, INT64_MAX};
    const size_t at = below(input.size());
    const size_t length = std::min(1 + below(16), input.size() - at);
    const std::string& donor = any_seed();
    const int64_t number = kEdgeNumbers[below(kEdgeNumbers.size())];
    const size_t number_size = size_t{4} << below(2);
    switch (below(8)) {
      case 0:
        input.erase(at, below(4) == 0 ? std::string::npos : length);
        break;
      case 1:
        input.insert(at, donor, below(donor.size() + 1), length);
        break;
      case 2:
        input.replace(at, number_size, reinterpret_cast<const char*>(&number), number_size);
        break;
      case 3:
        input.replace(at, 1, std::to_string(number));
        break;
      case 4:
        input[at] = input[below(input.size())];
        break;
      default:
        input[at] = static_cast<char>(input[at] ^ (1 << below(8)));
    }
  }

  const std::vector<std::string>& seeds_;
  RandomBits random_{0};
};

std::vector<std::string> read_seeds(const std::filesystem::path& folder) {
  std::vector<std::string> seeds;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) seeds.push_back(read_file(entry.path()));
  if (seeds.empty()) fail("{} holds no seeds", folder.string());
  std::sort(seeds.begin(), seeds.end());
  return seeds;
}

bool is_accepted(const std::string& input) {
  try {
    fuzz(input);
    return true;
  } catch (const Error&) {
    return false;
  } catch (const std::exception&) {
    write_file("fuzz-finding", input);
    log_error("the input is in {}", std::filesystem::absolute("fuzz-finding").string());
    throw;
  }
}

void run(const char* folder, int mutations) {
  set_log_level(LogLevel::kError);
  const std::vector<std::string> seeds = read_seeds(folder);
  if (std::count_if(seeds.begin(), seeds.end(), is_accepted) == 0) fail("every seed was refused");
  Mutator mutator(seeds);
  int accepted = 0;
  for (int i = 0; i < mutations; ++i) accepted += is_accepted(mutator.next()) ? 1 : 0;
  write_stdout(fmt::format("{} seeds, {} mutations, {} accepted\n", seeds.size(), mutations, accepted));
}

}  // namespace
}  // namespace lockstep

int main(int count, char** arguments) {
  try {
    if (count != 3) lockstep::fail("usage: {} SEED_FOLDER MUTATIONS", arguments[0]);
    lockstep::run(arguments[1], std::stoi(arguments[2]));
    return 0;
  } catch (const std::exception& error) {
    lockstep::log_error("{}", error.what());
    return 1;
  }
}
