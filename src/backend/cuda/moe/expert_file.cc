#include "backend/cuda/moe/expert_file.h"

#include <algorithm>

#include "base/parallel.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kListBytes = round_up<int64_t>(sizeof(ExpertMisses), kPlaceBytes);

int experts_in_round(int experts, int64_t expert_bytes) {
  constexpr int64_t kMostBytes = int64_t{256} << 20;
  constexpr int kMostExperts = 128;
  return static_cast<int>(std::clamp<int64_t>(kMostBytes / expert_bytes, 1, std::min(experts, kMostExperts)));
}

}  // namespace

ExpertFile::ExpertFile(Gpu& gpu, int experts, int64_t expert_bytes, std::shared_ptr<Buffer> stage)
    : gpu_(gpu),
      experts_(experts),
      expert_bytes_(expert_bytes),
      round_experts_(experts_in_round(experts, expert_bytes)),
      stage_(std::move(stage)) {
  for (int first = 0; first < experts; first += round_experts_) rounds_.push_back({this, first});
}

void ExpertFile::write(const uint8_t* packed) {
  auto file = std::make_unique<ScratchFile>(scratch_folder(), experts_ * expert_bytes_);
  for (int first = 0; first < experts_; first += round_experts_) {
    const int64_t bytes = std::min(round_experts_, experts_ - first) * expert_bytes_;
    gpu_.copy(staged(), packed + first * expert_bytes_, bytes);
    gpu_.synchronize();
    file->append({staged(), static_cast<size_t>(bytes)});
  }
  file_ = std::move(file);
}

void ExpertFile::read_all(uint8_t* packed) const {
  for (int first = 0; first < experts_; first += round_experts_) {
    const int64_t bytes = std::min(round_experts_, experts_ - first) * expert_bytes_;
    file_->read(first * expert_bytes_, {staged(), static_cast<size_t>(bytes)});
    gpu_.copy(packed + first * expert_bytes_, staged(), bytes);
    gpu_.synchronize();
  }
}

int64_t ExpertFile::stage_bytes(int experts, int64_t expert_bytes) {
  return kListBytes + experts_in_round(experts, expert_bytes) * expert_bytes;
}

uint8_t* ExpertFile::staged() const { return stage_->as() + kListBytes; }

const uint8_t* ExpertFile::stage_round(int round) const {
  const auto read = [](void* data) {
    const auto* own = static_cast<const Round*>(data);
    own->file->read_misses(own->first_miss);
  };
  gpu_.release_held();
  check(cudaLaunchHostFunc(gpu_.stream(), read, const_cast<Round*>(&rounds_.at(round))), "asking for experts on disk");
  gpu_.serialize_next_launch();
  return staged();
}

// Several threads keep a disk's queue full, and copy faster than one.
void ExpertFile::read_misses(int first_miss) const {
  constexpr int64_t kPieceBytes = int64_t{1} << 20;
  const int misses = std::clamp(wanted()->count - first_miss, 0, round_experts_);
  const int64_t pieces = ceil_div(expert_bytes_, kPieceBytes);
  parallel_for(misses * pieces, [&](int64_t index) {
    const int64_t miss = index / pieces;
    const int64_t start = index % pieces * kPieceBytes;
    const auto bytes = static_cast<size_t>(std::min(kPieceBytes, expert_bytes_ - start));
    file_->read(wanted()->list[first_miss + miss].expert * expert_bytes_ + start,
                {staged() + miss * expert_bytes_ + start, bytes});
  });
}

}  // namespace lockstep::cuda
