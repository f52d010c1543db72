#include "backend/devices.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {

std::vector<std::string> device_names() { return {"auto", "cpu", "cuda", "reference"}; }

void select_device(std::string_view name, BackendOptions& options) {
  constexpr std::string_view kNumbered = "cuda:";
  const std::string wanted = to_lower(name);
  const std::vector<std::string> names = device_names();
  if (const auto found = std::ranges::find(names, wanted); found != names.end()) {
    options.device = static_cast<Device>(found - names.begin());
    options.gpu.reset();
    options.gpus.clear();
    return;
  }
  std::vector<int> gpus;
  for (std::string_view item : split(wanted, ',')) {
    item = trim(item);
    if (item.starts_with(kNumbered)) item.remove_prefix(kNumbered.size());
    const std::optional<int> gpu = wanted.starts_with(kNumbered) ? whole_number(item) : std::nullopt;
    if (!gpu) {
      fail<UsageError>("device must be one of auto, cpu, cuda, cuda:N, cuda:N,M, reference, not '{}'{}", name,
                       did_you_mean(wanted, names));
    }
    gpus.push_back(*gpu);
  }
  if (std::ssize(gpus) > kMaxStages) fail<UsageError>("device names {} GPUs; the limit is {}", gpus.size(), kMaxStages);
  options.device = Device::kCuda;
  options.gpu = gpus.front();
  options.gpus = gpus.size() > 1 ? gpus : std::vector<int>();
}

}  // namespace lockstep
