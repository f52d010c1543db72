// An input is a route's path, a newline and a request body. It is translated, run briefly on a stand-in model and
// answered.
#include <future>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/strings.h"
#include "fuzz.h"
#include "generate/generation.h"
#include "generate/worker_pool.h"
#include "protocols/request_body.h"
#include "protocols/routes.h"
#include "server/scripted_model.h"
#include "text/chat_template.h"

namespace lockstep {
namespace {

constexpr int kMostReplyTokens = 6;
constexpr size_t kMostChoices = 8;

struct StandIn {
  WorkerPool worker{1};
  Tokenizer tokenizer = Tokenizer::of_bytes(320);
  ChatTemplate chat_template{tokenizer, read_text_file(LOCKSTEP_AGENT_TEMPLATE)};
  ScriptedModel executor{tokenizer, {}, 2048, 8};
  Engine engine{executor, {}};
  ServedModel model{.engine = engine,
                    .tokenizer = tokenizer,
                    .chat_template = chat_template,
                    .defaults = {.stop_tokens = tokenizer.info().end_of_turn},
                    .checkpoint_hints = [](const auto& /*prompt*/) { return std::vector<int>(); }};
};

class Collector : public Recipient {
 public:
  explicit Collector(WorkerPool& worker) : worker_(worker) {}

  void post(std::function<void()> task) override { worker_.post(std::move(task)); }
  void on_interrupted(std::function<void(int)> /*stop*/) override {}
  void open_stream(std::string /*keep_alive*/) override {}
  void write(std::string events) override { text_ += events; }
  void count_tokens(int /*count*/, std::optional<double> /*waited*/) override {}
  void finish(int status, std::string text, const Usage& /*usage*/) override { done.set_value({status, text_ + text}); }

  std::promise<std::pair<int, std::string>> done;

 private:
  WorkerPool& worker_;
  std::string text_;
};

void require_json_lines(std::string_view text) {
  for (std::string_view line : split(text, '\n')) {
    if (line.starts_with("data: ")) line.remove_prefix(6);
    if (line.empty() || line.starts_with("event: ") || line == "[DONE]") continue;
    require_property(Json::accept(line), "a response is JSON");
  }
}

ApiAnswer translate(const ServedModel& model, const ApiRoute& route, std::string_view body) {
  try {
    return answer(route, {model, Field(parse_request_body(std::string(body))), Stamp()});
  } catch (const Error&) {
    const ApiError error = current_api_error(route.dialect);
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
  ApiAnswer result = translate(stand_in.model, *route, input.substr(line_end + 1));
  Task* task = std::get_if<Task>(&result);
  if (task == nullptr) return require_json_lines(std::get<std::string>(result));
  if (task->requests.size() * task->requests.front().choices > kMostChoices) return;

  for (Request& request : task->requests) request.max_tokens = std::min(request.max_tokens, kMostReplyTokens);
  const auto collector = std::make_shared<Collector>(stand_in.worker);
  auto done = collector->done.get_future();
  generate(stand_in.model, std::move(*task), route->dialect, collector);
  const auto [status, text] = done.get();
  // One token in a prompt tells the stand-in to fail.
  const bool failed_on_cue = status == 500 && text.find("the scripted device failed") != std::string::npos;
  require_property(status == 200 || failed_on_cue, "a request that was accepted is answered");
  require_json_lines(text);
}

}  // namespace lockstep
