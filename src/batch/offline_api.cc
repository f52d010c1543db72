#include "batch/offline_api.h"

#include <map>
#include <utility>

#include "generate/generation.h"
#include "generate/work_count.h"
#include "generate/worker_pool.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

// Only the worker's one thread touches `cancellers` and `closing`.
struct Office {
  WorkCount unfinished;
  std::map<const Recipient*, std::function<void(int)>> cancellers;
  bool closing = false;
  WorkerPool worker{1};
};

class CallbackRecipient : public Recipient {
 public:
  CallbackRecipient(Office& office, OfflineApi::Callback done)
      : ticket_(office.unfinished), office_(office), done_(std::move(done)) {}

  void post(std::function<void()> task) override { office_.worker.post(std::move(task)); }
  void on_interrupted(std::function<void(int)> stop) override { office_.cancellers[this] = std::move(stop); }
  void open_stream(std::string /*keep_alive*/) override {}
  void write(std::string /*events*/) override {}
  void count_tokens(int /*count*/, std::optional<double> /*waited*/) override {}

  void finish(int status, std::string text, const Usage& usage) override {
    office_.cancellers.erase(this);
    if (!office_.closing) done_({status, std::move(text), usage.reached_context});
  }

 private:
  WorkCount::Ticket ticket_;
  Office& office_;
  OfflineApi::Callback done_;
};

}  // namespace

class OfflineApi::Impl {
 public:
  explicit Impl(const ServedModel& model) : model_(model) {}

  ~Impl() {
    office_.worker.post([this] {
      office_.closing = true;
      for (const auto& [recipient, cancel] : std::exchange(office_.cancellers, {})) cancel(kStatusAbandoned);
    });
    office_.unfinished.wait();
  }

  void submit(std::string_view path, const Json& body, const Stamp& stamp, Callback done) {
    const auto recipient = std::make_shared<CallbackRecipient>(office_, std::move(done));
    const auto reply = [&](int status, const std::string& text, const Usage& usage = {}) {
      recipient->post([=] { recipient->finish(status, text, usage); });
    };
    const ApiRoute* route = find_api_route(path);
    const Dialect dialect = route == nullptr ? Dialect::kOpenAi : route->dialect;
    try {
      if (route == nullptr || route->method != "POST") throw ApiError(404, fmt::format("no route POST {:.200}", path));
      ApiAnswer result = answer(*route, {model_, Field(body), stamp});
      Task* task = std::get_if<Task>(&result);
      if (task == nullptr) return reply(200, std::get<std::string>(result));
      task->stream = false;
      task->report_cached_tokens = false;
      generate(model_, std::move(*task), dialect, recipient);
    } catch (const std::exception& cause) {
      const ApiError error = current_api_error(dialect);
      reply(error.status, error_body(error, dialect),
            {.reached_context =
                 error.code == "context_length_exceeded" || dynamic_cast<const ContextOverflow*>(&cause) != nullptr});
    }
  }

 private:
  const ServedModel& model_;
  Office office_;
};

OfflineApi::OfflineApi(const ServedModel& model) : impl_(std::make_unique<Impl>(model)) {}
OfflineApi::~OfflineApi() = default;

void OfflineApi::submit(std::string_view path, const Json& body, const Stamp& stamp, Callback done) {
  impl_->submit(path, body, stamp, std::move(done));
}

}  // namespace lockstep
