#include "batch/batch_runner.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.h"
#include "base/progress.h"
#include "batch/offline_api.h"
#include "protocols/request_body.h"

namespace lockstep {
namespace {

// How far work may run ahead of a slow line. It bounds both memory and what a kill can cost.
constexpr size_t kMostUnwritten = 4096;

struct Call {
  std::string url;
  const Json* body;
};

// A line is OpenAI's envelope around a body, or a body by itself.
Call read_call(const Json& line) {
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

// What a record says of its line.
struct Subject {
  uint64_t id = 0;
  int64_t line = 0;
  std::string custom_id = "null";  // as JSON
  int limiting_context = 0;        // the context, if it cut or refused the request

  Record record(Record::Outcome outcome, const std::string& error, const std::string& response) const {
    const std::string limit = limiting_context > 0 ? fmt::format("{}{}", kContextOpening, limiting_context) : "";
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

  Record reply(int status, const std::string& body) const {
    const std::string response =
        fmt::format(R"({{"status_code":{},"request_id":"{}","body":{}}})", status, record_name(id), body);
    if (status == 200) return record(Record::Outcome::kAnswered, "null", response);
    const std::string message = Json::parse(body, nullptr, false).value("/error/message"_json_pointer, body);
    return status < 500 ? record(Record::Outcome::kRefused, error("invalid_request", message), response)
                        : record(Record::Outcome::kFailed, error("server_error", message), response);
  }
};

class BatchRunner {
 public:
  BatchRunner(const ServedModel& model, const BatchInput& input, const BatchSettings& settings)
      : engine_(model.engine),
        input_(input),
        date_(settings.date),
        batch_{input.record_ids(fmt::format("{} {}", model.fingerprint, settings.date)), model.fingerprint,
               model.engine.context()},
        most_running_(2 * model.engine.max_sequences()),
        api_(model) {}

  BatchSummary run(BatchOutput& output) {
    const std::vector<size_t> lines = output.resume(batch_);
    BatchSummary summary{.resumed = std::ssize(batch_.ids) - std::ssize(lines)};
    ProgressBar progress("Requests", batch_.ids.size(), ProgressBar::Unit::kItems, summary.resumed);
    for (size_t next = 0, written = 0; written < lines.size();) {
      // The lines that were under way are written, and the rest left for a rerun.
      const std::optional<std::string> failure = engine_.device_failure();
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
    if (const auto failure = engine_.device_failure()) fail("{}; the same command goes on from here", *failure);
    return summary;
  }

 private:
  void submit(size_t index) {
    const BatchInput::Line& line = input_.lines()[index];
    Subject subject{.id = batch_.ids[index], .line = line.number};
    try {
      const Json request = parse_request_json(std::string(line.text), "not JSON");
      if (request.contains("custom_id")) subject.custom_id = dump_json(request.at("custom_id"));
      const Call call = read_call(request);
      // Blank lines do not count towards the seed, so that they change no result.
      api_.submit(call.url, *call.body, {.id = record_name(subject.id), .created = date_, .seed = index + 1},
                  [this, index, subject](const OfflineApi::Response& response) mutable {
                    if (response.is_limited_by_context) subject.limiting_context = batch_.context;
                    deliver(index, subject.reply(response.status, response.body));
                  });
    } catch (const Error& error) {
      deliver(index, subject.refusal(error.what()));
    }
  }

  void deliver(size_t index, Record record) {
    const std::lock_guard lock(mutex_);
    finished_.emplace(index, std::move(record));
    --running_;
    changed_.notify_one();
  }

  const Engine& engine_;
  const BatchInput& input_;
  const int64_t date_;
  const BatchIdentity batch_;
  const int most_running_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<size_t, Record> finished_;
  int running_ = 0;
  OfflineApi api_;  // last, so that its callbacks have ended before the rest goes
};

}  // namespace

BatchSummary run_batch(const ServedModel& model, const BatchInput& input, BatchOutput& output,
                       const BatchSettings& settings) {
  if (settings.overwrite) output.clear();
  return BatchRunner(model, input, settings).run(output);
}

}  // namespace lockstep
