#include "base/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/log.h"
#include "base/units.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

size_t terminal_columns() {
  winsize size = {};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string_view label, uint64_t total, Unit unit, uint64_t done)
    : label_(escape_controls(label)),
      total_(total),
      unit_(unit),
      done_at_start_(done),
      on_terminal_(is_terminal(STDERR_FILENO)),
      done_(done) {}

ProgressBar::~ProgressBar() {
  if (last_drawn_ != start_) log_info("{} {}", label_, figures());
}

void ProgressBar::advance(uint64_t amount) {
  const std::lock_guard lock(mutex_);
  done_ += amount;
  const Clock::time_point now = Clock::now();
  if (now - last_drawn_ < (on_terminal_ ? 100ms : 5000ms) || !is_logged(LogLevel::kInfo)) return;
  last_drawn_ = now;
  draw();
}

std::string ProgressBar::figures() const {
  const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
  const double rate = static_cast<double>(done_ - done_at_start_) / seconds;
  std::string text = fmt::format("{}% ", total_ == 0 ? 100 : 100 * done_ / total_);
  if (unit_ == Unit::kBytes) {
    text += fmt::format("of {}, {}/s", format_bytes(total_), format_bytes(static_cast<uint64_t>(rate)));
  } else {
    text += fmt::format("({} of {}), {:.1f}/s", done_, total_, rate);
  }
  if (done_ < total_ && rate > 0) {
    text += fmt::format(", {} left", format_duration(static_cast<double>(total_ - done_) / rate));
  }
  return text;
}

void ProgressBar::draw() const {
  if (!on_terminal_) {
    log_info("{} {}", label_, figures());
    return;
  }
  constexpr size_t kCells = 16;
  const size_t filled = done_ >= total_ ? kCells : kCells * done_ / total_;
  std::string line = fmt::format(" [{:<{}}] {}", std::string(filled, '='), kCells, figures());
  // A line that wraps cannot be drawn over, so the label is shortened.
  const size_t columns = terminal_columns() - 1;
  line.resize(std::min(line.size(), columns));
  const std::string label = label_.substr(0, columns - line.size());
  std::fputs(fmt::format("{}{}\x1b[K\r", label.substr(0, valid_utf8_prefix(label)), line).c_str(), stderr);
}

}  // namespace lockstep
