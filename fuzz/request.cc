// An input is a route's path, a newline and a request body. It is translated, run briefly on a stand-in model and
// answered.
#include <future>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/strings.h"
#include "fuzz.h"
#include "generate/generation.h"
#include "protocols/routes.h"
#include "server/scripted_model.h"
#include "text/chat_template.h"

namespace lockstep {
namespace {

constexpr int kMostReplyTokens = 6;
constexpr int kMostChoices = 8;

struct StandIn {
  Tokenizer tokenizer = Tokenizer::of_bytes(320);
  ChatTemplate chat_template{tokenizer, read_text_file(LOCKSTEP_AGENT_TEMPLATE)};
  ScriptedModel executor{tokenizer, {}, 2048, 8};
  Engine engine{executor, {}};
  ServedModel model{.engine = engine,
                    .tokenizer = tokenizer,
                    .chat_template = chat_template,
                    .defaults = {.stop_tokens = tokenizer.info().end_of_turn}};
  Generator generator{model};
};

// Gathers the response's status and text.
class Collector : public Listener {
 public:
  Collector(std::unique_ptr<ReplyWriter> writer, bool stream, Dialect dialect)
      : writer_(std::move(writer)), stream_(stream), dialect_(dialect) {}

  std::promise<std::pair<int, std::string>> done;

 private:
  KeptTokens kept_tokens() const override { return writer_->kept_tokens(stream_); }

  void on_accepted() override {
    if (stream_) text_ = writer_->begin();
  }

  void on_progress(const Transcript& transcript, const Progress& progress) override {
    if (stream_) text_ += writer_->advance(transcript, progress);
  }

  void on_finished(Transcript& transcript) override {
    done.set_value({200, text_ + (stream_ ? writer_->end(transcript) : writer_->whole(transcript))});
  }

  void on_failed(const Transcript& transcript, std::exception_ptr cause) override {
    const ApiError error = to_api_error(cause, dialect_);
    done.set_value({error.status, text_ + (stream_ ? writer_->fail(transcript, error) : error_body(error, dialect_))});
  }

  std::unique_ptr<ReplyWriter> writer_;
  bool stream_;
  Dialect dialect_;
  std::string text_;
};

void require_json_lines(std::string_view text) {
  for (std::string_view line : split(text, '\n')) {
    if (line.starts_with("data: ")) line.remove_prefix(6);
    if (line.empty() || line.starts_with("event: ") || line == "[DONE]") continue;
    require_property(Json::accept(line), "a response is JSON");
  }
}

using Translation = std::variant<std::string, PendingReply>;

Translation translate(const ServedModel& model, const ApiRoute& route, std::string_view body) {
  try {
    const Json fields = parse_request_body(std::string(body));
    const ApiAnswer answer = route.answer({model, Field(fields), {.seed = 0}});
    if (const auto* plan = std::get_if<PlannedReply>(&answer)) return plan->prepare();
    return std::get<std::string>(answer);
  } catch (const Error&) {
    const ApiError error = to_api_error(std::current_exception(), route.dialect);
    require_property(error.status == 400, "a bad request is a 400");
    require_json_lines(error_body(error, route.dialect));
    throw;
  }
}

}  // namespace

void fuzz(std::string_view input) {
  static StandIn stand_in;
  const size_t line_end = input.find('\n');
  const ApiRoute* route = find_api_route(input.substr(0, line_end));
  if (route == nullptr || line_end == std::string_view::npos) fail("no route");
  Translation result = translate(stand_in.model, *route, input.substr(line_end + 1));
  auto* reply = std::get_if<PendingReply>(&result);
  if (reply == nullptr) return require_json_lines(std::get<std::string>(result));
  if (reply->request.sequences() > kMostChoices) return;

  for (Request& request : reply->request.prompts) request.max_tokens = std::min(request.max_tokens, kMostReplyTokens);
  const auto collector = std::make_shared<Collector>(std::move(reply->writer), reply->stream, route->dialect);
  auto done = collector->done.get_future();
  stand_in.generator.start(std::move(reply->request), collector);
  const auto [status, text] = done.get();
  // One token in a prompt tells the stand-in to fail.
  const bool failed_on_cue = status == 500 && text.find("the scripted device failed") != std::string::npos;
  // A reply that cannot meet its constraint is the client's error.
  require_property(status == 200 || status == 400 || failed_on_cue, "a request that was accepted is answered");
  require_json_lines(text);
}

}  // namespace lockstep
