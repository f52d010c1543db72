#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>

#include "base/files.h"
#include "base/json.h"
#include "base/progress.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "engine/scheduler.h"
#include "generate/adapters.h"
#include "session/fingerprint.h"
#include "session/session.h"

namespace lockstep {
namespace {

// Version 1.0 of NumPy's format, for a matrix of FP32.
std::string npy_header(int rows, int columns) {
  constexpr int kHeaderBytes = 118;  // with the ten bytes before it, aligns the data to 64
  const std::string fields =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}", rows, columns);
  return std::string{'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, kHeaderBytes, 0} +
         fmt::format("{:<{}}\n", fields, kHeaderBytes - 1);
}

class Score : public Command {
 public:
  void declare(Flags& flags) override {
    add_model_flags(flags, options_);
    flags.option("--ids", ids_, "Token ids, separated by commas").range(0);
    flags.option("-f,--file", file_, "A text to tokenize and score; - is standard input").value("FILE");
    flags.option("--choice", choices_, "Also score TEXT as what follows the file; may be repeated").value("TEXT");
    flags.option("--window", window_, "Score pieces of N tokens, each without the ones before it").range(2);
    flags.option("--logits", logits_path_, "Write the logits that follow each token as a .npy matrix").value("FILE");
    flags.option("--logits-every", logits_every_, "Write only those that follow every Nth token").range(1);
    add_option_flags(flags, options_, {"step_rows"});
    add_lora_flag(flags, options_);
    add_json_flag(flags, json_);
  }

  int run() override {
    if (ids_.empty() == file_.empty()) fail<UsageError>("give either --ids or --file");
    if (window_ > 0 && !logits_path_.empty()) fail<UsageError>("--logits cannot be combined with --window");
    if (!choices_.empty() && (file_.empty() || window_ > 0 || !logits_path_.empty())) {
      fail<UsageError>("--choice needs --file, and cannot be combined with --window or --logits");
    }
    if (std::ranges::count(choices_, "") > 0) fail<UsageError>("a --choice is empty");
    require_one_lora(options_);
    const std::string text = file_.empty() ? "" : read_text_file(file_);
    if (ids_.empty() && text.empty()) fail("{} is empty", file_);
    Model model = find_model(options_);
    model.pooling.require_lm_head();
    std::optional<Tokenizer> tokenizer;
    if (ids_.empty()) ids_ = tokenizer.emplace(load_tokenizer(model)).encode(text);
    const int window = window_ > 0 ? std::min(window_, length(ids_)) : length(ids_);
    if (!logits_path_.empty()) {
      logits_.emplace(logits_path_);
      logits_->write(npy_header(length(ids_) / logits_every_, model.description.vocabulary));
    }
    options_.load.max_sequences = 1;
    const AdapterRegistry adapters(model, options_.load, options_.adapters);
    for (const NamedAdapter& only : adapters.list()) adapter_ = only.adapter;
    const LoadedModel loaded(std::move(model), options_.backend, adapters.load_options());
    // It drives the scheduler itself: ids need no tokenizer, and a slow disk must hold the logits back.
    Scheduler scheduler(*loaded.executor,
                        loaded.suit({.prefix_cache = !choices_.empty(), .speculation = Speculation::kOff}));
    score_windows(scheduler, window);
    for (const std::string& choice : choices_)
      score_choice(scheduler, tokenizer->encode(choice, {.add_special = false}));
    computed_tokens_ = scheduler.statistics().computed_tokens;
    if (logits_) logits_->commit();
    if (json_) {
      const std::string base =
          tokenizer ? fingerprint(loaded.hash, *tokenizer, {}) : fingerprint(loaded.hash, loaded.model);
      write_stdout(as_json(fingerprint_with(base, adapter_)));
    } else {
      write_stdout(as_text());
    }
    return 0;
  }

 private:
  struct ScoredChoice {
    std::vector<TokenId> ids;
    std::vector<float> logprobs;

    double total() const { return std::accumulate(logprobs.begin(), logprobs.end(), 0.0); }
  };

  void score_choice(Scheduler& scheduler, const std::vector<TokenId>& ids) {
    Request request{.prompt = ids_, .max_tokens = 0, .score_prompt = true, .adapter = adapter_};
    request.prompt.insert(request.prompt.end(), ids.begin(), ids.end());
    scheduler.validate(request);
    std::vector<float> logprobs;
    scheduler.add(0, std::move(request), [&](const Event& event) {
      if (event.finish == FinishReason::kError) throw Error(event.error);
      for (const OutputToken& token : event.prompt_scores) logprobs.push_back(token.logprob);
    });
    scheduler.run_until([] { return false; });
    scored_choices_.push_back({ids, {logprobs.end() - length(ids), logprobs.end()}});
  }

  void score_windows(Scheduler& scheduler, int window) {
    ProgressBar progress("Scoring", ids_.size());
    for (int first = 0; first < length(ids_); first += window) {
      // The logits after the last token come with a reply of one token.
      Request request{.prompt = {ids_.begin() + first, ids_.begin() + std::min(first + window, length(ids_))},
                      .max_tokens = logits_ ? 1 : 0,
                      .score_prompt = true,
                      .keep_logits_every = logits_ ? logits_every_ : 0};
      request.adapter = adapter_;
      scheduler.validate(request);
      logprobs_.emplace_back();
      scheduler.add(first, std::move(request), [&](Event&& event) {
        take(event);
        progress.advance(event.prompt_scores.size());
      });
      scheduler.run_until([] { return false; });
      progress.advance();
    }
  }

  void take(const Event& event) {
    if (event.finish == FinishReason::kError) throw Error(event.error);
    for (const OutputToken& token : event.prompt_scores) logprobs_.emplace_back(token.logprob);
    if (!logits_) return;
    for (const auto* tokens : {&event.prompt_scores, &event.tokens}) {
      for (const OutputToken& token : *tokens) logits_->write(token.logits.data(), token.logits.size() * sizeof(float));
    }
  }

  // Not a number when no token was scored.
  double perplexity() const {
    double sum = 0;
    double count = 0;
    for (const auto& logprob : logprobs_) {
      sum += logprob.value_or(0);
      count += logprob ? 1 : 0;
    }
    return std::exp(-sum / count);
  }

  std::string as_json(const std::string& fingerprint) const {
    Json logprobs = Json::array();
    for (const auto& logprob : logprobs_) logprobs.push_back(logprob ? Json(*logprob) : Json());
    Json result{{"ids", ids_}, {"logprobs", logprobs}, {"perplexity", perplexity()}, {"fingerprint", fingerprint}};
    for (const ScoredChoice& choice : scored_choices_) {
      result["choices"].push_back({{"ids", choice.ids}, {"logprobs", choice.logprobs}, {"logprob", choice.total()}});
    }
    if (!choices_.empty()) result["computed_tokens"] = computed_tokens_;
    return dump_json(result) + "\n";
  }

  std::string as_text() const {
    std::string text;
    for (size_t index = 0; index < ids_.size(); ++index) {
      const auto& logprob = logprobs_[index];
      text += fmt::format("{}\t{}\n", ids_[index], logprob ? fmt::format("{}", *logprob) : "null");
    }
    if (ids_.size() > 1) text += fmt::format("perplexity\t{:.6g}\n", perplexity());
    for (size_t index = 0; index < choices_.size(); ++index) {
      text += fmt::format("choice {}\t{:.6g}\n", index + 1, scored_choices_[index].total());
    }
    return text;
  }

  SessionOptions options_;
  std::vector<TokenId> ids_;
  std::string file_;
  std::vector<std::string> choices_;
  int window_ = 0;
  std::string logits_path_;
  int logits_every_ = 1;
  bool json_ = false;

  std::shared_ptr<const Adapter> adapter_;
  std::optional<AtomicFileWriter> logits_;
  std::vector<std::optional<float>> logprobs_;
  std::vector<ScoredChoice> scored_choices_;
  int64_t computed_tokens_ = 0;
};

const RegisterCommand<Score> kRegistration("score", "Print each token's logprob, and the perplexity",
                                           {"lockstep score model.gguf --ids 1,2,3 --json",
                                            "lockstep score model.gguf --file book.txt --window 2048"});

}  // namespace
}  // namespace lockstep
