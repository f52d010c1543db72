#include "backend/cuda/sampling/records.h"

#include <algorithm>
#include <bit>

namespace lockstep::cuda {
namespace {

constexpr int64_t kRecordBytes = sizeof(SampleRecord);

std::vector<TokenId> tokens_in(std::span<const uint32_t> mask) {
  std::vector<TokenId> tokens;
  for (int word = 0; word < std::ssize(mask); ++word) {
    for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1) tokens.push_back(32 * word + std::countr_zero(bits));
  }
  return tokens;
}

}  // namespace

SampleLayout::SampleLayout(std::span<const StepOutput> outputs)
    : outputs_(static_cast<int>(outputs.size())), bytes_(outputs_ * kRecordBytes) {
  for (int index = 0; index < outputs_; ++index) {
    const StepOutput& output = outputs[index];
    const int top_logprobs = std::clamp(output.top_logprobs, 0, kMaxTopLogprobs);
    const int mask_words = output.forced < 0 ? std::clamp(output.sampling_mask_words, 0, kMaxVocabulary / 32) : 0;
    if (top_logprobs == 0 && mask_words == 0) continue;
    reports_.push_back({index, bytes_ - index * kRecordBytes, top_logprobs, mask_words});
    bytes_ += top_logprobs * int64_t{sizeof(TokenLogprob)} + 4 * int64_t{mask_words};
  }
}

void SampleLayout::prepare(SampleRecord* records) const {
  std::fill_n(records, outputs_, SampleRecord{});
  for (const Report& report : reports_) records[report.output].report_offset = report.offset;
}

std::vector<Sample> SampleLayout::read(const SampleRecord* records) const {
  std::vector<Sample> samples(outputs_);
  for (int index = 0; index < outputs_; ++index) {
    samples[index].drawn = records[index].drawn;
    samples[index].rank = records[index].rank;
  }
  for (const Report& report : reports_) {
    const SampleRecord& record = records[report.output];
    const auto* top = reinterpret_cast<const TokenLogprob*>(reinterpret_cast<const char*>(&record) + report.offset);
    Sample& sample = samples[report.output];
    sample.top.assign(top, top + record.top_count);
    sample.sampling_mask =
        tokens_in(std::span(reinterpret_cast<const uint32_t*>(top + report.top_logprobs), report.mask_words));
  }
  return samples;
}

}  // namespace lockstep::cuda
