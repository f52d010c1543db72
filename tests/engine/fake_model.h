#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backend/sampling/host_sampler.h"
#include "engine/fake_encoder.h"
#include "engine/token_span.h"
#include "model/executor.h"

namespace lockstep {

struct FakeOptions {
  ExecutorFacts facts{.vocabulary = 48,
                      .hidden = 4,
                      .adapters = 2,
                      .adapter_rank = 1,
                      .has_pages = true,
                      .has_slots = true,
                      .has_draft_head = true,
                      .capacity = {.pages = 256, .slots = 48},
                      .context = 8192,
                      .max_sequences = 32,
                      .max_step_rows = 256,
                      .routing = {.layers = 3, .experts = 1000, .active = 2, .expert_layers = {0, 2}},
                      .sees_images = true};
  int weights = 0;              // every row depends on it
  double predictability = 0.7;  // how often the likeliest token is the successor of the one before
  double head_accuracy = 0.8;   // how often a draft row has the logits that the trunk will have
  // Whether the logits that follow `token` at `position` are not numbers, in the trunk or the draft head.
  std::function<bool(int position, TokenId token, bool head)> gives_nan;

  // Simulated seconds. These are about those of a 9B model on a large GPU.
  double step_seconds = 2.3e-3;
  double row_seconds = 40e-6;
  double head_seconds = 0.4e-3;
  double host_seconds = 50e-6;  // from a step's end until the host has launched another
};

// Equal numbers give equal content, and 0 gives no adapter.
std::shared_ptr<const Adapter> fake_adapter(int number);

// A model whose logits are a hash of all the rows so far: tokens, embeddings, RoPE positions, adapter and weights.
// It keeps that hash in pages and slots as a real model keeps its state, and throws when they do not hold what a step
// says or the step breaks the executor's contract.
class FakeModel final : public Executor {
 public:
  explicit FakeModel(const FakeOptions& options = {});

  const ExecutorFacts& facts() const override { return options_.facts; }
  void launch(Program program, const Step& step) override;
  StepResult collect() override;
  void allow_replay(bool /*allowed*/) override {}
  void copy_page(int from, int to) override { pages_.at(to) = pages_.at(from); }
  void copy_slot(int from, int to) override { slots_.at(to) = slots_.at(from); }
  void read_cache(CacheUnit unit, int index, std::span<uint8_t> to) override;
  void write_cache(CacheUnit unit, int index, std::span<const uint8_t> from) override;
  void load_adapter(int slot, const Adapter& adapter) override;
  ImageEncoder* image_encoder() override { return &encoder_; }

  // Computed without pages or slots.
  std::vector<float> logits_after(TokenSpan tokens) const;
  // Host work between two calls.
  void spend(double seconds) { now_ += seconds; }
  // By cache index, as the layers were last given them.
  const std::map<int, RopePosition>& rope_positions() const { return rope_positions_; }
  const Step& latest_step() const { return latest_step_; }
  int outstanding() const { return length(outstanding_); }
  double now() const { return now_; }
  FakeOptions& options() { return options_; }
  FakeEncoder& encoder() { return encoder_; }
  void fail_next_step() { failing_ = true; }

 private:
  struct Row {
    TokenId token = -1;
    int position = -1;
    uint64_t hash = 0;    // of the rows up to this one
    uint64_t extras = 0;  // all that the row depends on besides its token; 0 for plain text
    RopePosition rope{};
    bool embedded = false;
  };
  // The last row that cannot be taken back, then the tentative ones.
  using Slot = std::vector<Row>;

  static Row follow(const Row& previous, TokenId token, uint64_t extras = 0);
  Row compute(const Row& previous, TokenId token, const RopePosition& rope, int adapter,
              std::span<const float> embedding = {}) const;
  std::span<const float> embedding_of(const Step& step, int row) const;
  std::vector<float> logits_of(const Row& row) const;
  void check_layout(const Step& step) const;
  Row& cell(const Step& step, const StepSequence& sequence, int position);
  Row resume(const Step& step, const StepSequence& sequence);
  TokenId token_of(const Step& step, int row) const;
  void count_tokens(const Step& step);
  void run_outputs(const Step& step);
  void run_layers(const Step& step);
  void run_draft(Program program, const Step& step);
  void conclude(const Step& step, const std::vector<Row>& rows, bool head, double seconds);

  FakeOptions options_;
  std::vector<std::array<Row, kPageTokens>> pages_;
  std::vector<Slot> slots_;
  std::map<int, int> adapters_ = {{0, 0}};  // by slot, the number that fake_adapter was given
  std::vector<Row> trunk_rows_;
  std::vector<Row> draft_rows_;
  std::vector<Row> held_rows_;  // by place, like the counts
  std::vector<std::vector<float>> counts_;
  std::vector<Sample> latest_samples_;
  std::deque<std::pair<double, StepResult>> outstanding_;  // with the time at which each ends
  Step latest_step_;
  Program latest_program_ = Program::kTrunk;
  std::map<int, RopePosition> rope_positions_;
  HostSampler sampler_;
  FakeEncoder encoder_{[this] {
    if (outstanding() > 0) fail("the fake encoder runs while a step is outstanding");
    latest_samples_.clear();  // as on a back end, where its step has no outputs
    return options_.weights;
  }};
  double now_ = 0;
  double busy_until_ = 0;
  bool failing_ = false;
};

}  // namespace lockstep
