#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <exception>
#include <future>
#include <iostream>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/strings.h"
#include "base/text_encoding.h"
#include "cli/command.h"
#include "cli/constraint_flags.h"
#include "cli/shared_flags.h"
#include "generate/adapters.h"
#include "generate/generation.h"
#include "generate/request.h"

namespace lockstep {
namespace {

constexpr int kInterruptedExit = 130;
constexpr std::chrono::milliseconds kInterruptPoll{50};

// While one lives, Ctrl-C ends the reply and not the program. A second Ctrl-C ends the program.
class InterruptWatch {
 public:
  InterruptWatch() {
    raised_ = false;
    previous_ = std::signal(SIGINT, [](int /*signal*/) {
      raised_ = true;
      std::signal(SIGINT, end_by_signal);
    });
  }
  ~InterruptWatch() { std::signal(SIGINT, previous_); }
  static bool raised() { return raised_; }

 private:
  inline static std::atomic<bool> raised_;
  void (*previous_)(int) = nullptr;
};

// A terminal would obey control characters in a model's text.
std::string shown_on(int descriptor, std::string text) {
  if (isatty(descriptor) != 0) {
    std::erase_if(text, [](unsigned char byte) { return byte < ' ' && byte != '\n' && byte != '\t'; });
  }
  return text;
}

struct Answer {
  Transcript transcript;
  double first_token_seconds = 0;
  double seconds = 0;
};

// Hands a reply over once it has ended or been cancelled. With `prints`, it prints the text as it comes.
class ReplyPrinter : public Listener {
 public:
  explicit ReplyPrinter(bool prints) : prints_(prints) {}

  std::future<Answer> answer() { return promise_.get_future(); }

 private:
  KeptTokens kept_tokens() const override { return KeptTokens::kAll; }

  void on_progress(const Transcript& transcript, const Progress& progress) override {
    answer_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    if (progress.first) answer_.first_token_seconds = answer_.seconds;
    for (const Progress::Piece& piece : progress.pieces) {
      if (prints_) print(piece, transcript.choices.front().parts[piece.part].kind);
    }
  }

  void on_finished(Transcript& transcript) override { hand_over(transcript); }

  void on_failed(const Transcript& transcript, std::exception_ptr cause) override {
    try {
      std::rethrow_exception(cause);
    } catch (const Cancelled&) {
      hand_over(transcript);
    } catch (const std::exception&) {
      promise_.set_exception(cause);
    }
  }

  void hand_over(const Transcript& transcript) {
    answer_.transcript = transcript;
    promise_.set_value(std::move(answer_));
  }

  // Reasoning goes to stderr, so that a pipe receives the answer alone.
  static void print(const Progress::Piece& piece, ReplyPart::Kind kind) {
    if (kind == ReplyPart::Kind::kReasoning) {
      const std::string shown = shown_on(STDERR_FILENO, piece.text);
      std::cerr << (wants_colour(STDERR_FILENO) ? "\x1b[2m" + shown + "\x1b[0m" : shown);
      return;
    }
    if (piece.opens && piece.part > 0) std::cerr << "\n\n";
    write_stdout(shown_on(STDOUT_FILENO, piece.text));
  }

  const bool prints_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Answer answer_;
  std::promise<Answer> promise_;
};

class Run : public Command {
 public:
  void declare(Flags& flags) override {
    add_model_flags(flags, options_);
    add_option_flags(flags, options_, {option_group::kScheduling, option_group::kChat, "logprobs_mode"});
    add_lora_flag(flags, options_);
    add_option_flags(flags, options_, {option_group::kAdapters});
    flags.option("PROMPT", prompt_, "What to ask; without it, a chat starts").may_be_empty();
    flags.option("-f,--file", file_, "Read the prompt from a file; - is standard input").value("FILE");
    flags.option("--ids", ids_, "The prompt as token ids, separated by commas").range(0);
    flags.option("--image", image_files_, "Show this PNG, JPEG or WebP file with the first message; may be repeated")
        .value("FILE");
    flags.option("--system", system_, "A system message").may_be_empty();
    flags.toggle("--raw", raw_, "Continue the text as it is, without the chat template");
    flags.option("--reasoning", effort_, "How hard a reasoning model thinks")
        .value("LEVEL")
        .one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
    flags.option("-n,--max-tokens", request_.max_tokens, "Most tokens in a reply").range(0);
    flags.option("--stop", request_.stop_strings, "End the reply before this text");
    flags.toggle("--ignore-eos", request_.ignore_eos, "Go on past the end of the turn");
    flags.option("--seed", request_.seed, "The same seed gives the same reply (default: random)");
    add_json_flag(flags, json_);
    constraint_.declare(flags);
    add_sampling_flags(flags, request_.sampling);
  }

  int run() override {
    if ((prompt_ ? 1 : 0) + (file_.empty() ? 0 : 1) + (ids_.empty() ? 0 : 1) > 1) {
      fail<UsageError>("give only one of PROMPT, --file and --ids");
    }
    if ((raw_ || !ids_.empty()) && (system_ || !effort_.empty() || !image_files_.empty())) {
      fail<UsageError>("--image, --system and --reasoning need the chat template, which --raw and --ids leave out");
    }
    for (const std::string& file : image_files_) {
      images_.push_back({0, std::make_shared<const ImageSource>(ImageSource{file, read_file(file)})});
    }
    if (!file_.empty()) prompt_ = raw_ ? read_text_file(file_) : std::string(trim(read_text_file(file_)));
    if (prompt_ && prompt_->empty()) fail<UsageError>("the prompt is empty");
    request_.response_format = constraint_.read();
    if (!request_.seed) request_.seed = random_seed();  // one for all turns of a chat
    if (options_.load.max_sequences == 0) options_.load.max_sequences = 1;
    require_one_lora(options_);

    Session session(options_);
    const ServedModel model = served_model(session);
    for (const NamedAdapter& only : loaded_adapters(model)) request_.adapter = only.adapter;
    forget();
    if (!prompt_ && ids_.empty()) return chat(model);
    return take_turn(model, prompt_.value_or("")) ? 0 : kInterruptedExit;
  }

 private:
  void forget() {
    messages_.clear();
    if (system_) messages_.push_back({.role = "system", .text = *system_});
  }

  int chat(const ServedModel& model) {
    const bool typed = isatty(STDIN_FILENO) != 0;
    if (typed) log_info("End a line with \\ to continue it. /clear starts afresh, Ctrl-C ends a reply, Ctrl-D quits.");
    while (const std::optional<std::string> message = read_message(typed)) {
      if (*message == "/exit" || *message == "/quit") break;
      try {
        if (*message == "/clear") {
          forget();
        } else if (!message->empty() && !take_turn(model, *message) && !typed) {
          return kInterruptedExit;
        }
      } catch (const ContextOverflow& overflow) {
        if (!typed) throw;
        log_error("{}; /clear starts afresh", overflow.what());
      }
    }
    return 0;
  }

  static std::optional<std::string> read_message(bool typed) {
    std::string message;
    for (std::string line;; message.back() = '\n') {
      if (typed) std::fputs(message.empty() ? "> " : ". ", stderr);
      if (!std::getline(std::cin, line)) return message.empty() ? std::nullopt : std::optional(message);
      if (line.ends_with('\r')) line.pop_back();
      message += decode_text(line, "standard input");
      if (!message.ends_with('\\')) return std::string(trim(message));
    }
  }

  // False if Ctrl-C ended the reply.
  bool take_turn(const ServedModel& model, const std::string& message) {
    Chat chat{{.messages = messages_, .reasoning_effort = effort_}};
    chat.messages.push_back({.role = "user", .text = message, .images = images_});
    if (!ids_.empty() || raw_) {
      request_.input = std::vector{ids_.empty() ? Prompt(TextPrompt{message}) : Prompt(ids_)};
    } else {
      request_.input = chat;
    }
    const std::optional<PreparedRequest> prepared = await_preparation(model);
    if (!prepared) return false;
    const Answer answer = await_answer(model, *prepared);
    const ChoiceRecord& reply = answer.transcript.choices.front();
    report(model, prepared->prompts.front(), answer);
    messages_ = std::move(chat.messages);
    images_.clear();
    messages_.push_back({.role = "assistant", .text = reply.joined(ReplyPart::Kind::kContent)});
    return reply.ending != Ending::kNone;
  }

  // Nothing if Ctrl-C ended it.
  std::optional<PreparedRequest> await_preparation(const ServedModel& model) const {
    const InterruptWatch watch;
    std::stop_source stop;
    auto prepared = std::async(std::launch::async, [&] { return prepare(model, request_, stop.get_token()); });
    while (prepared.wait_for(kInterruptPoll) == std::future_status::timeout) {
      if (InterruptWatch::raised()) stop.request_stop();
    }
    return InterruptWatch::raised() ? std::nullopt : std::optional(prepared.get());
  }

  Answer await_answer(const ServedModel& model, const PreparedRequest& request) const {
    const InterruptWatch watch;
    const auto printer = std::make_shared<ReplyPrinter>(!json_);
    std::future<Answer> answer = printer->answer();
    Generator generator(model);
    const Canceller cancel = generator.start(request, printer);
    while (answer.wait_for(kInterruptPoll) == std::future_status::timeout) {
      if (InterruptWatch::raised()) cancel();
    }
    return answer.get();
  }

  void report(const ServedModel& model, const Request& request, const Answer& answer) const {
    const ChoiceRecord& reply = answer.transcript.choices.front();
    const std::string text = reply.joined(ReplyPart::Kind::kContent);
    const std::string_view finish = reply.ending == Ending::kNone ? "cancelled" : finish_reason(reply.ending);
    if (json_) {
      Json ids = Json::array();
      Json logprobs = Json::array();
      for (const OutputToken& token : reply.tokens) {
        ids.push_back(token.id);
        logprobs.push_back(token.logprob);
      }
      const std::string reasoning = reply.joined(ReplyPart::Kind::kReasoning);
      const Json result{
          {"prompt_ids", request.prompt}, {"ids", ids},
          {"logprobs", logprobs},         {"text", text},
          {"reasoning", reasoning},       {"finish_reason", finish},
          {"seed", request.seed},         {"fingerprint", fingerprint_with(model.fingerprint(), request.adapter)}};
      write_stdout(dump_json(result) + "\n");
    } else if (!text.ends_with('\n')) {
      write_stdout("\n");
    }
    const double decoding = answer.seconds - answer.first_token_seconds;
    const std::string rate =
        reply.tokens.size() > 1 && decoding > 1e-3
            ? fmt::format(" at {:.1f} tok/s", static_cast<double>(reply.tokens.size() - 1) / decoding)
            : "";
    log_info("read {} tokens ({} cached) in {:.2f} s, wrote {}{}; {}, seed {}", request.prompt.size(),
             answer.transcript.usage.cached_tokens, answer.first_token_seconds, reply.tokens.size(), rate, finish,
             request.seed);
  }

  SessionOptions options_;
  GenerationRequest request_;
  ConstraintFlags constraint_;
  std::optional<std::string> prompt_;
  std::string file_;
  std::vector<TokenId> ids_;
  std::vector<std::string> image_files_;
  std::optional<std::string> system_;
  std::string effort_;
  bool raw_ = false;
  bool json_ = false;

  std::vector<ClientMessage> messages_;
  std::vector<PlacedImage> images_;  // for the next message
};

const RegisterCommand<Run> kRegistration("run", "Answer a prompt, or chat",
                                         {"lockstep run hf:HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'",
                                          "lockstep run model.gguf",
                                          "lockstep run model.gguf --raw 'Once upon a time' -n 64 --seed 1 --json"});

}  // namespace
}  // namespace lockstep
