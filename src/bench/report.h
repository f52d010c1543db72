#pragma once

#include <memory>
#include <string>

#include "base/json.h"
#include "bench/measure.h"

namespace lockstep {

// Collects measurements. Each `add` returns its lines for people, so that they can be shown as they come.
class BenchReport {
 public:
  BenchReport(const LoadedModel& loaded, double load_seconds, double read_ceiling);
  ~BenchReport();

  std::string heading() const;
  std::string add(const PrefillResult& result);
  std::string add(const DecodeResult& result);
  std::string add(const VerifyStepResult& result);
  std::string add(const SecondTurnResult& result);
  // The top-level rates are those of the first prefill and the first decode row.
  std::string json() const;

 private:
  std::string add_profile(const Profile& profile, Json& row) const;

  const LoadedModel& loaded_;
  double load_seconds_;
  double read_ceiling_;
  std::unique_ptr<Json> json_;
};

}  // namespace lockstep
