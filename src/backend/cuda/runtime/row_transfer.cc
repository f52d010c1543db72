#include "backend/cuda/runtime/row_transfer.h"

#include <algorithm>
#include <vector>

#include "backend/cuda/runtime/resources.h"
#include "backend/cuda/runtime/row_transfer_arguments.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kScaleBytes = sizeof(float);

// Normalised rows travel with ready scales, whatever form their writer left, so rows of several steps can be joined.
struct PinnedRows final : StagedRows {
  struct Item {
    Buffer values;
    Buffer scales;
  };
  std::vector<Item> items;
};

int64_t row_bytes(const Rows& rows) {
  return int64_t{DeviceRows::stride_for(rows.width)} * (rows.kind == RowsKind::kFloat ? 4 : 2);
}

}  // namespace

std::unique_ptr<StagedRows> PinnedRowTransfer::make_staging(RowsList like, int capacity) {
  const DeviceScope scope(own_.device());
  auto staged = std::make_unique<PinnedRows>();
  for (const Rows* rows : like) {
    staged->items.push_back({Buffer::pinned(capacity * row_bytes(*rows)),
                             Buffer::pinned(rows->kind == RowsKind::kNormalized ? capacity * kScaleBytes : 0)});
  }
  return staged;
}

void PinnedRowTransfer::copy_out(RowsList from, int count, StagedRows& to, int first) {
  const DeviceScope scope(own_.device());
  auto item = static_cast<PinnedRows&>(to).items.begin();
  for (const Rows* listed : from) {
    const DeviceRows& rows = device_rows(*listed);
    const auto& [values, scales] = *item++;
    const int held = std::min(count, rows.count);
    own_.copy(values.as() + first * row_bytes(rows), rows.memory().as(), held * row_bytes(rows));
    if (rows.kind != RowsKind::kNormalized) continue;
    own_.serialize_next_launch();
    own_.launch(ready_scales_kernel(), {held, 1, 32},
                ReadyScalesArgs{.scales = rows.token_scales, .ready = scales.as<float>() + first}, {"ready scales"});
  }
  own_.synchronize();
}

void PinnedRowTransfer::copy_in(const StagedRows& from, int count, RowsList to) {
  const DeviceScope scope(own_.device());
  auto item = static_cast<const PinnedRows&>(from).items.begin();
  for (Rows* listed : to) {
    DeviceRows& rows = device_rows(*listed);
    const auto& [values, scales] = *item++;
    if (count > rows.capacity) fail("{} rows do not fit {}", count, rows.capacity);
    own_.copy(rows.memory().as(), values.as(), count * row_bytes(rows));
    rows.count = count;
    if (rows.kind != RowsKind::kNormalized) continue;
    own_.copy(rows.ready_scales(), scales.as(), count * kScaleBytes);
    rows.token_scales = {.ready = rows.ready_scales()};
  }
  own_.synchronize();
}

}  // namespace lockstep::cuda
