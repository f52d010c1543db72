#include "backend/common/host_row_transfer.h"

#include <algorithm>
#include <vector>

namespace lockstep {
namespace {

struct StagedFloats final : StagedRows {
  std::vector<std::vector<float>> items;
};

}  // namespace

std::unique_ptr<StagedRows> HostRowTransfer::make_staging(RowsList like, int capacity) {
  auto staged = std::make_unique<StagedFloats>();
  for (const Rows* rows : like) staged->items.emplace_back(int64_t{capacity} * rows->width);
  return staged;
}

void HostRowTransfer::copy_out(RowsList from, int count, StagedRows& to, int first) {
  auto item = static_cast<StagedFloats&>(to).items.begin();
  for (const Rows* rows : from) {
    const int64_t width = rows->width;
    std::copy_n(backend_->read_rows(*rows).begin(), std::min(count, rows->count) * width,
                (item++)->begin() + first * width);
  }
}

void HostRowTransfer::copy_in(const StagedRows& from, int count, RowsList to) {
  auto item = static_cast<const StagedFloats&>(from).items.begin();
  for (Rows* rows : to) backend_->write_rows(std::span(*item++).first(int64_t{count} * rows->width), *rows);
}

}  // namespace lockstep
