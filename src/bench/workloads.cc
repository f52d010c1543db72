#include "bench/workloads.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <optional>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {
namespace {

constexpr int64_t kMostTokens = 1 << 26;
constexpr int kSharedTokens = 512;
constexpr double kPromptRange = 128;  // the longest of varied prompts over the shortest
constexpr double kReplyRange = 32;

std::vector<Workload> named_workloads() {
  return {{"prefill_2k", 1, 2048, 1},
          {"single", 1, 2048, 257},
          {"prefill_32k", 1, 32768, 1},
          {"batch_16", 16, 512, 256},
          {"batch_64", 64, 512, 256},
          {"rollouts_256", 256, 128, 256},
          {"saturated", 256, 1024, 128},
          {.name = "mixed", .requests = 96, .prompt_tokens = 8192, .reply_tokens = 512, .varied = true, .rate = 16}};
}

std::optional<Workload> parse_shape(const std::string& text) {
  std::array<int, 3> sizes{};
  const char* next = text.data();
  const char* end = next + text.size();
  for (int& size : sizes) {
    if (next != text.data() && (next == end || *next++ != 'x')) return std::nullopt;
    next = std::from_chars(next, end, size).ptr;
    if (size < 1) return std::nullopt;
  }
  if (next != end) return std::nullopt;
  return Workload{text, sizes[0], sizes[1], sizes[2]};
}

}  // namespace

std::vector<std::string> workload_names() {
  std::vector<std::string> names;
  for (const Workload& workload : named_workloads()) names.push_back(workload.name);
  return names;
}

Workload find_workload(const std::string& name) {
  for (const Workload& workload : named_workloads()) {
    if (workload.name == name) return workload;
  }
  const std::optional<Workload> shape = parse_shape(name);
  if (!shape) {
    fail<UsageError>("'{}' is neither REQUESTSxPROMPTxREPLY, such as 64x512x256, nor one of {}", name,
                     join(workload_names(), ", "));
  }
  if (int64_t{shape->prompt_tokens} + shape->reply_tokens > kMostTokens / shape->requests) {
    fail<UsageError>("{} has more than {} tokens in all", name, kMostTokens);
  }
  return *shape;
}

std::vector<WorkloadRequest> draw_requests(const Workload& workload, RandomTokens& tokens) {
  constexpr int kSteps = 1 << 20;
  RandomTokens shapes(0, 1);
  const auto uniform = [&] { return static_cast<double>(shapes.between(1, kSteps)) / kSteps; };
  const auto up_to = [&](int most, double range) {
    return workload.varied ? static_cast<int>(std::ceil(most / std::pow(range, uniform()))) : most;
  };
  const std::vector<TokenId> shared = tokens.draw(workload.varied ? kSharedTokens : 0);
  std::vector<WorkloadRequest> requests;
  requests.reserve(workload.requests);
  double arrival = 0;
  for (int index = 0; index < workload.requests; ++index) {
    const std::vector<TokenId> start = index % 2 == 0 ? shared : std::vector<TokenId>();
    const int own = up_to(workload.prompt_tokens - static_cast<int>(start.size()), kPromptRange);
    requests.push_back({arrival, tokens.extend(start, own), up_to(workload.reply_tokens, kReplyRange)});
    const double pause = -std::log(uniform());  // drawn at any rate, so that the lengths stay the same
    if (workload.rate > 0) arrival += pause / workload.rate;
  }
  return requests;
}

}  // namespace lockstep
