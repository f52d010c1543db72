#include "bench/kernel_report.h"

#include <nlohmann/json.hpp>

#include "base/json.h"

namespace lockstep {

std::string KernelReport::heading() const {
  return fmt::format("{} back end, {}; read ceiling {:.1f} GB/s\n{:34} {:>6} {:>10} {:>8} {:>8} {:>8}\n", backend_.name,
                     backend_.hardware, ceiling_ / 1e9, "kernel", "tokens", "us", "GB/s", "ceiling", "TFLOP/s");
}

std::string KernelReport::add(const std::vector<KernelTime>& times) {
  std::string lines;
  for (const KernelTime& time : times) {
    const double rate = time.bytes / time.seconds;
    lines += fmt::format("{:34} {:6} {:10.2f} {:8.1f} {:7.0f}% {:8.3f}\n", time.name, time.tokens, time.seconds * 1e6,
                         rate / 1e9, 100 * rate / ceiling_, time.flops / time.seconds / 1e12);
    times_.push_back(time);
  }
  return lines;
}

std::string KernelReport::json() const {
  Json report = {{"backend", backend_.name}, {"hardware", backend_.hardware}, {"read_ceiling_gb_s", ceiling_ / 1e9}};
  Json& kernels = report["kernels"] = Json::array();
  for (const KernelTime& time : times_) {
    kernels.push_back({{"name", time.name},
                       {"tokens", time.tokens},
                       {"microseconds", time.seconds * 1e6},
                       {"gb_s", time.bytes / time.seconds / 1e9},
                       {"ceiling_share", time.bytes / time.seconds / ceiling_},
                       {"tflop_s", time.flops / time.seconds / 1e12}});
  }
  return dump_json(report) + "\n";
}

}  // namespace lockstep
