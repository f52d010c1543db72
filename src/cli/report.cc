#include <fcntl.h>
#include <sys/mman.h>
#include <sys/utsname.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>

#include "backend/factory/factory.h"
#include "base/files.h"
#include "base/host_limits.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/units.h"
#include "cli/child_process.h"
#include "cli/command.h"
#include "cli/report_configs.h"
#include "cli/shared_flags.h"
#include "model/family.h"

namespace lockstep {
namespace {

using Words = std::vector<std::string>;

// A bug tracker takes some 65,000 characters, and the first failures say the most.
constexpr size_t kMostLines = 40;
constexpr size_t kMostLineBytes = 240;

// A model to run, with a title that tells nothing private.
struct Subject {
  std::string title;
  Words words;
};

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// The config is a file without a name, which the commands inherit.
Subject twin(std::string_view config, const std::string& format, int layers = 0) {
  const std::string path = fmt::format("/proc/self/fd/{}", memfd_create("config", 0));
  File(path, O_WRONLY).write(built_in_config(config));
  return {fmt::format("a twin of {} in {}{}", config, format, layers > 0 ? fmt::format(", {} layers", layers) : ""),
          {path, "--format", format, "--layers", std::to_string(layers)}};
}

std::string system_name() {
  constexpr std::string_view kKey = "PRETTY_NAME=";
  std::ifstream file("/etc/os-release");
  std::string line;
  while (std::getline(file, line) && !line.starts_with(kKey)) line.clear();
  utsname kernel{};
  uname(&kernel);
  // What follows the version may have been named by whoever built the kernel.
  const std::string release = kernel.release;
  return fmt::format("{}, kernel {}{}", line.empty() ? "Linux" : replace_all(line.substr(kKey.size()), "\"", ""),
                     release.substr(0, release.find_first_not_of("0123456789.")),
                     release.find("WSL2") != std::string::npos ? " (WSL2)" : "");
}

// What went as it should needs no line of its own. Nor does bench's title, which names a twin by its file descriptor.
bool is_routine(std::string_view line) {
  static const std::regex kRoutine(
      R"(^.{54,}? (ok  |skipped:) .*|.{20} (ok|n/a) +\d+  .*|condition +result .*|\d+-twin \(.*|)");
  return std::regex_match(line.begin(), line.end(), kRoutine);
}

class Report : public Command {
 public:
  void declare(Flags& flags) override {
    add_model_argument(flags, model_.model).is_required = false;
    const auto store_device = [this](const std::string& name) {
      select_device(name, backend_);
      device_ = name;
    };
    flags.custom("--device", "NAME", store_device, "As for other commands; with cuda:0,1 the models are split")
        .choices = device_names();
    flags.option("--size", size_, "How much `check` does").one_of({"auto", "quick", "small", "full"});
    flags.option("--time-limit", time_limit_, "Seconds that each part may take").range(1);
  }

  int run() override {
    const bool is_gpu =
        backend_.device == Device::kCuda || (backend_.device == Device::kAuto && cuda_obstacle().empty());
    const std::vector<Subject> subjects = choose_subjects(is_gpu);
    write_stdout("```text\n" + describe_machine());
    Words devices;
    for (const int gpu : std::set(backend_.gpus.begin(), backend_.gpus.end())) {
      devices.push_back(fmt::format("cuda:{}", gpu));
    }
    for (const std::string& device : devices.empty() ? Words{device_} : devices) {
      run_part("check on " + device, {"check", "--device", device, "--size", size_});
    }
    const Words device = {"--device", device_};
    for (const Subject& subject : std::span(subjects).first(subjects.size() - 1)) {
      run_part("verify " + subject.title, Words{"verify"} + subject.words + device + verify_words(is_gpu));
    }
    run_part("bench " + subjects.back().title, Words{"bench"} + subjects.back().words + device + bench_words(is_gpu));
    write_stdout(fmt::format("\n{}\n```\n", failures_ == 0 ? "PASSED" : "FAILED"));
    return failures_ == 0 ? 0 : 1;
  }

 private:
  // These keep a model within the memory of a small card.
  static Words verify_words(bool is_gpu) {
    return is_gpu ? Words{"--sequences", "16"} : Words{"--sequences", "4", "--longest-prompt", "80", "--one-load"};
  }
  static Words bench_words(bool is_gpu) {
    return is_gpu ? Words{"-p", "2048", "-n", "64", "-b", "1,32"} : Words{"-p", "128", "-n", "16"};
  }

  // Those to verify, and then the one to time.
  std::vector<Subject> choose_subjects(bool is_gpu) {
    if (!model_.model.empty()) {
      const Model model = find_model(model_);
      private_words_ = {std::filesystem::absolute(model.path), model.path, model_.model, model.name};
      const Subject own{fmt::format("MODEL ({}, {} layers of width {}, {})", model.description.family->name,
                                    model.description.layers, model.description.hidden, model.format),
                        {std::filesystem::absolute(model.path)}};
      return {own, own};
    }
    if (!is_gpu) return {twin("Qwen3-0.6B", "q4_k_m", 2), twin("Qwen3-0.6B", "q4_k_m")};
    // A hybrid repeats itself after four layers, and each stage needs one.
    const int layers = std::max(4, static_cast<int>(backend_.gpus.size()));
    return {twin("Qwen3.5-9B", "nvfp4", layers), twin("Qwen3.5-35B-A3B", "q4_k_m", layers), twin("Qwen3-8B", "q4_k_m")};
  }

  static std::string describe_machine() {
    std::string text =
        fmt::format("lockstep {}\nsystem    {}\nprocessor {}; {} free\n", LOCKSTEP_VERSION, system_name(),
                    make_backend({Device::kCpu})->info().hardware, format_bytes(available_host_bytes()));
    for (const std::string& line : describe_gpus()) text += fmt::format("{:10}{}\n", "gpu", line);
    return text;
  }

  void run_part(const std::string& title, const Words& words) {
    log_info("running {}", title);
    const ChildResult result = run_self(words + Words{"--quiet"}, time_limit_);
    failures_ += result.failure.empty() ? 0 : 1;
    std::string text = fmt::format("\n{}: {} ({:.0f} s)\n", title,
                                   result.failure.empty() ? "ok" : "FAILED, " + result.failure, result.seconds);
    std::vector<std::string_view> lines = split(result.output, '\n');
    std::erase_if(lines, [](std::string_view line) { return is_routine(line.substr(0, kMostLineBytes)); });
    for (size_t index = 0; index < lines.size(); ++index) {
      // The last lines say where a part ended.
      if (index < kMostLines || index + 2 >= lines.size()) {
        text += fmt::format("  {}\n", escape_controls(without_names(lines[index]).substr(0, kMostLineBytes)));
      } else if (index == kMostLines) {
        text += fmt::format("  ({} more lines)\n", lines.size() - kMostLines - 2);
      }
    }
    write_stdout(text);
  }

  std::string without_names(std::string_view line) const {
    static const std::regex kSpecial(R"([^\w])");
    static const std::regex kPath(R"((^|[ ('"])/(?!dev/[a-z]+\b(?!/))[^:,)'"]+)");
    std::string text(line.substr(0, 4 * kMostLineBytes));
    for (const std::string& word : private_words_) {
      const std::regex whole("(^|\\W)" + std::regex_replace(word, kSpecial, "\\$&") + "(?!\\w)");
      text = std::regex_replace(text, whole, "$1MODEL");
    }
    return std::regex_replace(text, kPath, "$1PATH");
  }

  ModelOptions model_;
  BackendOptions backend_;
  std::string device_ = "auto";
  std::string size_ = "auto";
  int time_limit_ = 900;
  Words private_words_;
  int failures_ = 0;
};

const RegisterCommand<Report> kRegistration("report",
                                            "Test and time this machine, and print a report to paste into a bug",
                                            {"lockstep report > report.txt", "lockstep report --device cuda:0,1",
                                             "lockstep report model.gguf"});

}  // namespace
}  // namespace lockstep
