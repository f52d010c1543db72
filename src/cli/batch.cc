#include <chrono>
#include <cstdlib>
#include <sstream>

#include "base/log.h"
#include "batch/batch_runner.h"
#include "cli/command.h"
#include "cli/shared_flags.h"
#include "generate/served_model.h"

namespace lockstep {
namespace {

// Unix time at noon UTC.
int64_t parse_date(const std::string& text) {
  std::istringstream stream(text);
  int year = 0;
  unsigned month = 0;
  unsigned day = 0;
  std::array<char, 2> dashes{};
  stream >> year >> dashes[0] >> month >> dashes[1] >> day;
  const std::chrono::year_month_day date{std::chrono::year(year), std::chrono::month(month), std::chrono::day(day)};
  if (!stream.eof() || fmt::format("{:04}-{:02}-{:02}", year, month, day) != text || !date.ok() || year < 1970) {
    fail<UsageError>("--date must be a date such as 2026-01-31, not '{}'", text);
  }
  return std::chrono::seconds(std::chrono::sys_days(date).time_since_epoch() + std::chrono::hours(12)).count();
}

class Batch : public Command {
 public:
  void declare(Flags& flags) override {
    add_session_flags(flags, options_);
    flags.option("INPUT", input_path_, "One JSON request per line; - is standard input").value("FILE").required();
    flags.option("-o,--output", output_path_, "Where results go; a rerun goes on where it ends").value("FILE");
    flags.toggle("--overwrite", overwrite_, "Discard what the output file holds");
    flags.option("--date", date_, "The date that responses and chat templates show").value("YYYY-MM-DD");
    add_image_access_flags(flags, image_access_);
  }

  int run() override {
    setenv("TZ", "UTC0", 1);  // or a template that prints the time would follow the machine's zone
    const BatchSettings settings{parse_date(date_), overwrite_};
    const BatchInput input(input_path_);
    std::error_code ignored;
    if (std::filesystem::equivalent(input_path_, output_path_, ignored)) {
      fail<UsageError>("the output must not be the input file");
    }
    BatchOutput output(output_path_);
    Session session(options_);
    ServedModel model = served_model(session);
    model.image_access = image_access_;
    const BatchSummary summary = run_batch(model, input, output, settings);

    log_info("{} answered, {} kept from an earlier run", summary.answered, summary.resumed);
    if (summary.refused > 0) log_warning("bad lines: {}; their records say what is wrong", summary.refused);
    if (summary.failed > 0) fail("requests that failed: {}; the same command tries them again", summary.failed);
    return 0;
  }

 private:
  SessionOptions options_;
  ImageAccess image_access_;
  std::string input_path_;
  std::string output_path_ = "-";
  std::string date_ = "2026-01-01";  // Today's would make a rerun's results depend on when it happens.
  bool overwrite_ = false;
};

const RegisterCommand<Batch> kRegistration("batch", "Answer a file of requests; resumes after an interruption",
                                           {"lockstep batch model.gguf requests.jsonl -o results.jsonl"});

}  // namespace
}  // namespace lockstep
