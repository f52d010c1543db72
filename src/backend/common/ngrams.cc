#include "backend/common/ngrams.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

using TableRow = std::pair<const MatrixView*, int>;

std::vector<TableRow> rows_of(const NgramShape& shape, const HostTable& table, std::span<const TokenId> ngram) {
  const int heads_each = shape.heads() / (shape.order() - 1);
  const int shard_rows = table.shards.front().rows;
  std::vector<TableRow> rows;
  uint64_t hash = static_cast<uint64_t>(ngram[0]) * shape.multipliers[0];
  bool is_cut = false;
  for (int back = 1; back < shape.order(); ++back) {
    is_cut = is_cut || ngram[back] == shape.boundary;
    hash ^= static_cast<uint64_t>(is_cut ? shape.boundary : ngram[back]) * shape.multipliers[back];
    for (int head = (back - 1) * heads_each; head < back * heads_each; ++head) {
      const auto row = static_cast<int64_t>(shape.first_rows[head] + hash % shape.head_rows[head]);
      rows.emplace_back(&table.shards[row / shard_rows], static_cast<int>(row % shard_rows));
    }
  }
  return rows;
}

// Page faults would wait for the disk one after another, and each would read far more than its row.
void start_reading(const MatrixView& shard, int row) {
  const int64_t bytes = row_bytes(shard.type, shard.cols);
  const uint8_t* first = shard.data + row * bytes;
  const size_t within = reinterpret_cast<uintptr_t>(first) % getpagesize();
  madvise(const_cast<uint8_t*>(first - within), within + bytes, MADV_WILLNEED);
}

}  // namespace

std::vector<TokenId> step_ngrams(const NgramShape& shape, const Step& step, std::span<const TokenId> tokens,
                                 const std::function<std::span<TokenId>(int slot)>& ring_of) {
  std::vector<TokenId> ngrams;
  for (const StepSequence& sequence : step.sequences) {
    const std::span<TokenId> ring = ring_of(sequence.state_slot);
    for (int row = 0; row < sequence.rows; ++row) {
      const int position = sequence.position + row;
      ring[position % ring.size()] = tokens[sequence.first_row + row];
      for (int back = 0; back < shape.order(); ++back) {
        ngrams.push_back(back > position ? shape.boundary : ring[(position - back) % ring.size()]);
      }
    }
  }
  return ngrams;
}

void validate_lookup(const NgramShape& shape, const HostTable* table, int width) {
  if (table == nullptr || table->shards.empty()) fail("a lookup of n-grams lacks its table");
  const MatrixView& first = table->shards.front();
  const auto is_alike = [&](const MatrixView& shard) { return shard.rows == first.rows && shard.cols == first.cols; };
  if (!std::ranges::all_of(table->shards, is_alike)) fail("the shards of a table of n-grams differ in shape");
  if (first.cols * shape.heads() != width) {
    fail("{} heads of {} values do not fill rows of {}", shape.heads(), first.cols, width);
  }
  const uint64_t rows = table->shards.size() * first.rows;
  if (shape.table_rows() > rows) fail("the n-grams' hash names {} rows of a table of {}", shape.table_rows(), rows);
}

void look_up_ngram(const NgramShape& shape, const HostTable& table, std::span<const TokenId> ngram,
                   std::span<float> out) {
  const std::vector<TableRow> rows = rows_of(shape, table, ngram);
  for (const auto& [shard, row] : rows) {
    if (shard->file_backed) start_reading(*shard, row);
  }
  for (const auto& [shard, row] : rows) {
    dequantize_row(*shard, row, out.first(shard->cols));
    out = out.subspan(shard->cols);
  }
}

}  // namespace lockstep
