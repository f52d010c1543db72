#include "bench/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lockstep {

std::string add_profile(const Profile& profile, double read_ceiling, Json& row) {
  if (profile.steps == 0) return {};
  if (profile.operations.empty()) return "    this back end keeps no profile\n";
  double total = 0;
  for (const OperationTime& operation : profile.operations) total += operation.seconds;
  const double steps = profile.steps;
  std::string text = fmt::format("    {:<40} {:>6} {:>10} {:>6} {:>9} {:>9} {:>8} {:>8}\n", "operation, per step",
                                 "calls", "us", "share", "us/call", "floor us", "GB/s", "TFLOP/s");
  for (const OperationTime& operation : profile.operations) {
    const auto calls = static_cast<double>(operation.calls);
    const double seconds = std::max(operation.seconds, 1e-12);
    const double floor = operation.bytes / read_ceiling;
    text += fmt::format("    {:<40} {:>6.4g} {:>10.1f} {:>5.1f}% {:>9.2f} {:>9.2f} {:>8.1f} {:>8.3g}\n", operation.name,
                        calls / steps, seconds / steps * 1e6, 100 * seconds / total, seconds / calls * 1e6,
                        floor / calls * 1e6, operation.bytes / seconds / 1e9, operation.flops / seconds / 1e12);
    row["profile"].push_back({{"operation", operation.name},
                              {"calls", calls / steps},
                              {"seconds", seconds / steps},
                              {"bytes", operation.bytes / steps},
                              {"flops", operation.flops / steps}});
  }
  return text + fmt::format("    {:<40} {:>6} {:>10.1f}\n", "all", "", total / steps * 1e6);
}

}  // namespace lockstep
