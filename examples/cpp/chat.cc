// Streams a reply, then scores it and finds the very logprobs that it was generated with.
#include <lockstep/llm.h>

#include <cstdio>
#include <exception>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs("usage: chat MODEL PROMPT\n", stderr);
    return 2;
  }
  const lockstep::Llm llm(argv[1]);
  lockstep::Sampling sampling;
  sampling.max_tokens = 32;
  sampling.seed = 1;
  lockstep::Job job = llm.chat({{"user", argv[2]}}, sampling);
  while (const auto piece = job.next()) {
    std::fwrite(piece->text.data(), 1, piece->text.size(), stdout);
    std::fflush(stdout);
  }

  const lockstep::JobResult& result = job.result();
  const std::vector<lockstep::ScoredToken>& reply = result.outputs[0].tokens;
  std::vector<int32_t> ids;
  for (const auto& token : result.prompt) ids.push_back(token.id);
  for (const auto& token : reply) ids.push_back(token.id);
  const std::vector<lockstep::ScoredToken> scores = llm.score(ids);
  size_t equal = 0;
  for (size_t i = 0; i < reply.size(); ++i) equal += scores[result.prompt.size() + i].logprob == reply[i].logprob;
  std::printf("\n%zu of %zu logprobs are equal when scored\n", equal, reply.size());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
