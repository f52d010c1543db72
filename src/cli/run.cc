#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <iostream>
#include <mutex>

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/strings.h"
#include "base/text_encoding.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "engine/clock.h"
#include "session/session.h"
#include "text/reply_parser.h"

namespace lockstep {
namespace {

constexpr int kInterruptedExit = 130;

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

// Carries events from the engine's thread, which a slow terminal must not hold up.
class Mailbox {
 public:
  void post(Event&& event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(std::move(event));
    posted_.notify_one();
  }

  // Empty after a short wait.
  std::vector<Event> take() {
    std::unique_lock lock(mutex_);
    posted_.wait_for(lock, std::chrono::milliseconds(50), [&] { return !events_.empty(); });
    return std::exchange(events_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<Event> events_;
};

// A terminal would obey control characters in a model's text.
std::string shown_on(int descriptor, std::string text) {
  if (isatty(descriptor) != 0) {
    std::erase_if(text, [](unsigned char byte) { return byte < ' ' && byte != '\n' && byte != '\t'; });
  }
  return text;
}

struct Answer {
  std::vector<TokenId> ids;
  std::vector<float> logprobs;
  std::string text;
  std::string reasoning;
  FinishReason finish = FinishReason::kNone;
  int cached_tokens = 0;
  double first_token_seconds = 0;
  double seconds = 0;
};

class Run : public Command {
 public:
  void declare(Flags& flags) override {
    add_session_flags(flags, options_);
    flags.option("PROMPT", prompt_, "What to ask; without it, a chat starts").may_be_empty();
    flags.option("-f,--file", file_, "Read the prompt from a file; - is standard input").value("FILE");
    flags.option("--ids", ids_, "The prompt as token ids, separated by commas").range(0);
    flags.option("--system", system_, "A system message").may_be_empty();
    flags.toggle("--raw", raw_, "Continue the text as it is, without the chat template");
    flags.option("--reasoning", effort_, "How hard a reasoning model thinks")
        .value("LEVEL")
        .one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
    flags.option("-n,--max-tokens", max_tokens_, "Most tokens in a reply").range(0);
    flags.option("--stop", stop_strings_, "End the reply before this text");
    flags.toggle("--ignore-eos", ignore_eos_, "Go on past the end of the turn");
    flags.option("--seed", seed_, "The same seed gives the same reply (default: random)");
    add_json_flag(flags, json_);
    add_sampling_flags(flags, sampling_);
  }

  int run() override {
    if ((prompt_ ? 1 : 0) + (file_.empty() ? 0 : 1) + (ids_.empty() ? 0 : 1) > 1) {
      fail<UsageError>("give only one of PROMPT, --file and --ids");
    }
    if ((raw_ || !ids_.empty()) && (system_ || !effort_.empty())) {
      fail<UsageError>("--system and --reasoning need the chat template, which --raw and --ids leave out");
    }
    if (!file_.empty()) prompt_ = raw_ ? read_text_file(file_) : std::string(trim(read_text_file(file_)));
    if (prompt_ && prompt_->empty()) fail<UsageError>("the prompt is empty");
    if (!seed_) seed_ = random_seed();
    if (options_.load.max_sequences == 0) options_.load.max_sequences = 1;

    Session session(options_);
    forget();
    if (!prompt_ && ids_.empty()) return chat(session);
    return take_turn(session, prompt_.value_or("")) == FinishReason::kCancelled ? kInterruptedExit : 0;
  }

 private:
  void forget() {
    messages_ = Json::array();
    if (system_) messages_.push_back({{"role", "system"}, {"content", *system_}});
  }

  int chat(Session& session) {
    const bool typed = isatty(STDIN_FILENO) != 0;
    if (typed) log_info("End a line with \\ to continue it. /clear starts afresh, Ctrl-C ends a reply, Ctrl-D quits.");
    while (const std::optional<std::string> message = read_message(typed)) {
      if (*message == "/exit" || *message == "/quit") break;
      try {
        if (*message == "/clear") {
          forget();
        } else if (!message->empty() && take_turn(session, *message) == FinishReason::kCancelled && !typed) {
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

  FinishReason take_turn(Session& session, const std::string& message) {
    Request request = session.default_request();
    sampling_.apply(request.sampling);
    request.seed = seed_.value_or(0);
    request.max_tokens = max_tokens_.value_or(request.max_tokens);
    if (ignore_eos_) request.stop_tokens.clear();

    ChatRequest conversation{.messages = messages_, .reasoning_effort = effort_, .context = session.engine().context()};
    conversation.messages.push_back({{"role", "user"}, {"content", message}});
    ReplyFormat format;
    if (!ids_.empty()) {
      request.prompt = ids_;
    } else if (raw_) {
      request.prompt = session.tokenizer().encode(message, {.context = conversation.context});
    } else {
      ChatPrompt prompt = session.chat_template().render(conversation);
      request.prompt = std::move(prompt.tokens);
      request.checkpoint_hints = turn_boundaries(session.tokenizer(), request.prompt);
      format = std::move(prompt.reply_format);
    }

    const Answer answer = generate(session, request, ReplyParser(format, stop_strings_));
    report(session, request, answer);
    messages_ = std::move(conversation.messages);
    messages_.push_back({{"role", "assistant"}, {"content", answer.text}});
    return answer.finish;
  }

  Answer generate(Session& session, const Request& request, ReplyParser parser) const {
    const InterruptWatch watch;
    const auto mailbox = std::make_shared<Mailbox>();
    const double start = steady_seconds();
    const RequestId id =
        session.engine().submit(request, [mailbox](Event&& event) { mailbox->post(std::move(event)); });
    Answer answer;
    while (answer.finish == FinishReason::kNone) {
      for (const Event& event : mailbox->take()) {
        if (event.finish == FinishReason::kError && !parser.matched_stop()) throw Error(event.error);
        if (answer.ids.empty()) answer.first_token_seconds = steady_seconds() - start;
        for (const OutputToken& token : event.tokens) {
          if (parser.matched_stop()) break;
          answer.ids.push_back(token.id);
          answer.logprobs.push_back(token.logprob);
          const bool ends_reply = event.finish == FinishReason::kStop && &token == &event.tokens.back();
          if (!ends_reply) show(parser.push(session.tokenizer(), token.id), answer);
        }
        answer.cached_tokens = event.cached_tokens;
        answer.finish = event.finish;
      }
      if (parser.matched_stop() || InterruptWatch::raised()) session.engine().cancel(id);
    }
    answer.seconds = steady_seconds() - start;
    show(parser.finish(answer.finish != FinishReason::kStop), answer);
    if (parser.matched_stop()) answer.finish = FinishReason::kStop;
    return answer;
  }

  // Reasoning goes to stderr, so that a pipe receives the answer alone.
  void show(const std::vector<ReplyEvent>& events, Answer& answer) const {
    for (const ReplyEvent& event : events) {
      const bool reasoning = event.kind == ReplyEvent::Kind::kReasoning;
      if (!json_ && reasoning) {
        const std::string text = shown_on(STDERR_FILENO, event.text);
        std::cerr << (wants_colour(STDERR_FILENO) ? "\x1b[2m" + text + "\x1b[0m" : text);
      } else if (!json_) {
        if (answer.text.empty() && !answer.reasoning.empty()) std::cerr << "\n\n";
        write_stdout(shown_on(STDOUT_FILENO, event.text));
      }
      (reasoning ? answer.reasoning : answer.text) += event.text;
    }
  }

  void report(Session& session, const Request& request, const Answer& answer) const {
    const char* finish = answer.finish == FinishReason::kStop     ? "stop"
                         : answer.finish == FinishReason::kLength ? "length"
                                                                  : "cancelled";
    if (json_) {
      const Json result{{"prompt_ids", request.prompt},  {"ids", answer.ids},
                        {"logprobs", answer.logprobs},   {"text", answer.text},
                        {"reasoning", answer.reasoning}, {"finish_reason", finish},
                        {"seed", request.seed},          {"fingerprint", session.fingerprint()}};
      write_stdout(dump_json(result) + "\n");
    } else if (!answer.text.ends_with('\n')) {
      write_stdout("\n");
    }
    const double decoding = answer.seconds - answer.first_token_seconds;
    const std::string rate =
        answer.ids.size() > 1 && decoding > 1e-3
            ? fmt::format(" at {:.1f} tok/s", static_cast<double>(answer.ids.size() - 1) / decoding)
            : "";
    log_info("read {} tokens ({} cached) in {:.2f} s, wrote {}{}; {}, seed {}", request.prompt.size(),
             answer.cached_tokens, answer.first_token_seconds, answer.ids.size(), rate, finish, request.seed);
  }

  SessionOptions options_;
  SamplingOverrides sampling_;
  std::optional<std::string> prompt_;
  std::string file_;
  std::vector<TokenId> ids_;
  std::optional<std::string> system_;
  std::string effort_;
  std::vector<std::string> stop_strings_;
  std::optional<int> max_tokens_;
  std::optional<uint64_t> seed_;
  bool raw_ = false;
  bool ignore_eos_ = false;
  bool json_ = false;

  Json messages_;
};

const RegisterCommand<Run> kRegistration("run", "Answer a prompt, or chat",
                                         {"lockstep run hf:HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'",
                                          "lockstep run model.gguf",
                                          "lockstep run model.gguf --raw 'Once upon a time' -n 64 --seed 1 --json"});

}  // namespace
}  // namespace lockstep
