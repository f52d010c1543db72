#include "batch/batch_runner.h"

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "generate/adapters.h"
#include "generate/generation.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

// How far work may run ahead of a slow line. It bounds both memory and what a kill can cost.
constexpr size_t kMostUnwritten = 4096;

struct Call {
  std::string url;
  const Json* body;
};

// A line is OpenAI's envelope around a body, or a body by itself.
Call read_call(const Json& line, const Pooling& pooling) {
  if (!line.is_object()) fail("a request must be a JSON object");
  const Json& body = line.contains("body") ? line.at("body") : line;
  if (!body.is_object()) fail("\"body\" must be a JSON object");
  if (const Json method = line.value("method", Json()); !method.is_null() && method != "POST" && method != "post") {
    fail("\"method\" must be POST");
  }
  if (const Json url = line.value("url", Json()); !url.is_null()) {
    if (!url.is_string()) fail("\"url\" must be a string such as /v1/chat/completions");
    return {url.get<std::string>(), &body};
  }
  if (body.contains("query") && body.contains("documents")) return {"/v1/rerank", &body};
  if (!pooling.generates()) return {pooling.labels.empty() ? "/v1/embeddings" : "/classify", &body};
  if (body.contains("messages")) return {"/v1/chat/completions", &body};
  if (body.contains("prompt")) return {"/v1/completions", &body};
  if (body.contains("input")) return {"/v1/responses", &body};
  fail("a request needs \"messages\", \"prompt\" or \"input\"");
}

struct Record {
  enum class Outcome : uint8_t { kAnswered, kRefused, kFailed };
  Outcome outcome = Outcome::kAnswered;
  std::string text;
};

// Makes the record of one line.
struct RecordWriter {
  uint64_t id = 0;
  int64_t line = 0;
  int context = 0;
  std::string custom_id = "null";      // as JSON
  bool is_limited_by_context = false;  // it cut or refused the request, so a larger one gives another record

  Record record(Record::Outcome outcome, const std::string& error, const std::string& response) const {
    const std::string limit = is_limited_by_context ? fmt::format("{}{}", kContextOpening, context) : "";
    return {outcome, fmt::format(R"({}{},"error":{},"custom_id":{},"response":{}}})"
                                 "\n",
                                 record_opening(id), limit, error, custom_id, response)};
  }

  std::string error(std::string_view code, std::string_view message) const {
    return dump_json({{"code", code}, {"message", fmt::format("line {}: {}", line, message)}, {"line", line}});
  }

  Record refusal(std::string_view message) const {
    return record(Record::Outcome::kRefused, error("invalid_request", message), "null");
  }

  std::string response(int status, const std::string& body) const {
    return fmt::format(R"({{"status_code":{},"request_id":"{}","body":{}}})", status, record_name(id), body);
  }

  Record answer(const std::string& body) const {
    return record(Record::Outcome::kAnswered, "null", response(200, body));
  }

  Record failure(const std::exception_ptr& cause, Dialect dialect) {
    const ApiError refused = to_api_error(cause, dialect);
    if (refused.status == 500) log_error("a request failed: {}", refused.what());
    is_limited_by_context |= refused.code == kContextLengthExceeded;
    const std::string text = response(refused.status, error_body(refused, dialect));
    return refused.status < 500 ? record(Record::Outcome::kRefused, error("invalid_request", refused.what()), text)
                                : record(Record::Outcome::kFailed, error("server_error", refused.what()), text);
  }
};

class LineListener : public Listener {
 public:
  LineListener(RecordWriter records, std::unique_ptr<ReplyWriter> writer, Dialect dialect,
               std::function<void(Record)> deliver)
      : records_(std::move(records)), writer_(std::move(writer)), dialect_(dialect), deliver_(std::move(deliver)) {}

  KeptTokens kept_tokens() const override { return writer_->kept_tokens(false); }

  void on_finished(Transcript& transcript) override {
    transcript.usage.cached_tokens = 0;  // The count depends on timing, and a record must not.
    records_.is_limited_by_context |= transcript.usage.reached_context;
    deliver_(records_.answer(writer_->whole(transcript)));
  }

  void on_failed(const Transcript& transcript, std::exception_ptr error) override {
    records_.is_limited_by_context |= transcript.usage.reached_context;
    deliver_(records_.failure(error, dialect_));
  }

 private:
  RecordWriter records_;
  std::unique_ptr<ReplyWriter> writer_;
  Dialect dialect_;
  std::function<void(Record)> deliver_;
};

BatchIdentity identify(const ServedModel& model, const BatchInput& input, int64_t date) {
  BatchIdentity batch{.fingerprint = model.fingerprint(), .context = model.engine.context()};
  std::string setup = fmt::format("{} {}", batch.fingerprint, date);
  // With room for adapters, what a line's `model` means depends on all their names.
  if (adapters_of(model) != nullptr) setup += "\n" + model.name;
  for (const NamedAdapter& one : loaded_adapters(model)) {
    batch.adapter_fingerprints.push_back(fingerprint_with(batch.fingerprint, one.adapter));
    setup += fmt::format("\n{} {}", one.name, batch.adapter_fingerprints.back());
  }
  batch.ids = input.record_ids(setup);
  return batch;
}

class BatchRunner {
 public:
  BatchRunner(const ServedModel& model, const BatchInput& input, const BatchSettings& settings)
      : model_(model),
        input_(input),
        date_(settings.date),
        batch_(identify(model, input, settings.date)),
        most_running_(2 * model.engine.max_sequences()),
        generator_(model) {}

  BatchSummary run(BatchOutput& output) {
    const std::vector<size_t> lines = output.resume(batch_);
    BatchSummary summary{.resumed = std::ssize(batch_.ids) - std::ssize(lines)};
    ProgressBar progress("Requests", batch_.ids.size(), ProgressBar::Unit::kItems, summary.resumed);
    for (size_t next = 0, written = 0; written < lines.size();) {
      // The lines that were under way are written, and the rest left for a rerun.
      const std::optional<std::string> failure = model_.engine.device_failure();
      if (failure && written == next) break;
      const auto may_submit = [&] {
        return !failure && next < lines.size() && running_ < most_running_ && next - written < kMostUnwritten;
      };
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return finished_.contains(lines[written]) || may_submit(); });
      if (auto node = finished_.extract(lines[written])) {
        lock.unlock();
        Record& record = node.mapped();
        output.write(lines[written], std::move(record.text));
        summary.answered += record.outcome == Record::Outcome::kAnswered ? 1 : 0;
        summary.refused += record.outcome == Record::Outcome::kRefused ? 1 : 0;
        summary.failed += record.outcome == Record::Outcome::kFailed ? 1 : 0;
        progress.advance();
        ++written;
      } else {
        ++running_;
        lock.unlock();
        submit(lines[next++]);
      }
    }
    output.finish();
    if (const auto failure = model_.engine.device_failure()) fail("{}; the same command goes on from here", *failure);
    return summary;
  }

 private:
  void submit(size_t index) {
    const BatchInput::Line& line = input_.lines()[index];
    RecordWriter records{.id = batch_.ids[index], .line = line.number, .context = batch_.context};
    try {
      const Json request = parse_request_json(std::string(line.text), "not JSON");
      if (request.contains("custom_id")) records.custom_id = dump_json(request.at("custom_id"));
      start(index, read_call(request, model_.pooling), records);
    } catch (const Error& error) {
      deliver(index, records.refusal(error.what()));
    }
  }

  void start(size_t index, const Call& call, RecordWriter records) {
    const ApiRoute* route = find_api_route(call.url);
    const Dialect dialect = route == nullptr ? Dialect::kOpenAi : route->dialect;
    try {
      if (route == nullptr || route->method != "POST") {
        throw ApiError(404, fmt::format("no route POST {:.200}", call.url));
      }
      // Blank lines do not count towards the seed, so that they change no result.
      const RequestMetadata metadata{.id = record_name(records.id), .created = date_, .seed = index + 1};
      ApiAnswer answer = route->answer({model_, Field(*call.body), metadata});
      const auto* plan = std::get_if<PlannedReply>(&answer);
      if (plan == nullptr) return deliver(index, records.answer(std::get<std::string>(answer)));
      PendingReply reply = plan->prepare();
      records.is_limited_by_context = plan->is_truncated;
      const auto done = [this, index](Record record) { deliver(index, std::move(record)); };
      generator_.start(std::move(reply.request),
                       std::make_shared<LineListener>(records, std::move(reply.writer), dialect, done));
    } catch (const std::exception&) {
      deliver(index, records.failure(std::current_exception(), dialect));
    }
  }

  void deliver(size_t index, Record record) {
    const std::lock_guard lock(mutex_);
    finished_.emplace(index, std::move(record));
    --running_;
    changed_.notify_one();
  }

  const ServedModel& model_;
  const BatchInput& input_;
  const int64_t date_;
  const BatchIdentity batch_;
  const int most_running_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<size_t, Record> finished_;
  int running_ = 0;
  Generator generator_;  // last, so that its listeners have ended before the rest goes
};

}  // namespace

BatchSummary run_batch(const ServedModel& model, const BatchInput& input, BatchOutput& output,
                       const BatchSettings& settings) {
  if (settings.overwrite) output.clear();
  return BatchRunner(model, input, settings).run(output);
}

}  // namespace lockstep
