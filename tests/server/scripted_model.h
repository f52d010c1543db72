#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <vector>

#include "backend/sampling/host_sampler.h"
#include "model/executor.h"
#include "text/tokenizer.h"

namespace lockstep {

// A stand-in for a hybrid model, under the real engine and sampler. Its logits are noise that depends on every
// earlier token, as read back from the pages.
//
// If `folder` holds SEED.reply, a request with that seed says that text and ends its turn, unless a mask forbids it,
// and the prompt that it saw is written to SEED.prompt. Each BEL byte takes 10 ms to read, and a NAK fails the step.
// For clients that send no seed, N.cue from 0 up holds a text: a prompt gets N.reply for the last such that it
// contains. A CAN fails that step and all later ones, and the logits that follow a SUB are not numbers.
class ScriptedModel : public Executor {
 public:
  ScriptedModel(Tokenizer tokenizer, std::filesystem::path folder, int context, int max_sequences);

  const ExecutorFacts& facts() const override { return facts_; }
  void launch(Program program, const Step& step) override;
  StepResult collect() override;
  void allow_replay(bool /*allowed*/) override {}
  void copy_page(int from, int to) override;
  // Slots hold nothing. They are declared so that the prefix cache has to plan checkpoints.
  void copy_slot(int /*from*/, int /*to*/) override {}

 private:
  struct Cell {
    TokenId token = 0;
    uint64_t history = 0;
  };

  struct Script {
    int start = 0;
    std::vector<TokenId> tokens;
  };

  Cell& cell(const Step& step, const StepSequence& sequence, int position);
  void read_rows(const Step& step, const StepSequence& sequence);
  void count_tokens(const Step& step);
  // The cells of a row's sequence, up to that row.
  std::vector<Cell> text_of(int row);
  const Script* find_script(const std::vector<Cell>& text, const StepOutput& output);
  std::vector<float> logits(const std::vector<Cell>& text, const StepOutput& output);

  Tokenizer tokenizer_;
  std::filesystem::path folder_;
  ExecutorFacts facts_;
  std::vector<Cell> cells_;
  std::map<uint64_t, Script> scripts_;
  HostSampler sampler_;
  Step layers_;                            // the latest step with tokens, the drawn ones filled in
  std::map<int, std::vector<Cell>> held_;  // by place, like the counts
  std::map<int, std::vector<float>> counts_;
  std::vector<Sample> latest_;
  std::deque<StepResult> results_;
  bool lost_ = false;
};

}  // namespace lockstep
