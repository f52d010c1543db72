// The sets of requests that `bench --workload` times from the first arrival to the last token.
#pragma once

#include <string>
#include <vector>

#include "engine/random_tokens.h"

namespace lockstep {

struct Workload {
  std::string name;
  int requests = 0;
  int prompt_tokens = 0;  // with `varied`, these two are the most
  int reply_tokens = 0;
  bool varied = false;  // lengths spread over a wide range, and every other prompt starts with the same tokens
  int rate = 0;         // requests a second, at random moments; with 0 all arrive at once
};

std::vector<std::string> workload_names();
// One of those names, or REQUESTSxPROMPTxREPLY. Throws UsageError.
Workload find_workload(const std::string& name);

struct WorkloadRequest {
  double arrival = 0;  // seconds
  std::vector<TokenId> prompt;
  int reply_tokens = 0;
};

// In order of arrival. Lengths and times are the same in each call, and the tokens are new.
std::vector<WorkloadRequest> draw_requests(const Workload& workload, RandomTokens& tokens);

}  // namespace lockstep
