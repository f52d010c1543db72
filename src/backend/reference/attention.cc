#include <algorithm>
#include <cmath>

#include "backend/common/two_way.h"
#include "backend/reference/layers.h"
#include "base/parallel.h"

namespace lockstep::reference {
namespace {

void round_to_8_bits(Floats head) {
  float largest = 0;
  for (const float value : head) largest = std::max(largest, std::abs(value));
  const float step = largest / 127;
  if (step == 0) return;
  for (float& value : head) value = std::nearbyint(value / step) * step;
}

// One sequence's keys and values in one layer. With a window, the step's own wait beside the ring until it is over.
class History {
 public:
  History(const StepSequence& sequence, const Step& step, HostCache& cache, int layer)
      : shape_(cache.shape().attention_layers[layer]),
        start_(sequence.position),
        fresh_(shape_.window > 0 ? sequence.rows : 0, 2 * shape_.kv_heads * shape_.head_size) {
    if (shape_.window > 0) {
      ring_ = cache.window_ring(sequence.state_slot, layer);
    } else {
      pages_ = cache.attention_pages(sequence, step, layer);
    }
  }

  Floats token(int position) {
    if (shape_.window == 0) return run(pages_[position / kPageTokens], position % kPageTokens, fresh_.width);
    return position < start_ ? in_ring(position) : fresh_.row(position - start_);
  }
  Floats key(int position, int head) { return run(token(position), head, shape_.head_size); }
  Floats value(int position, int head) { return key(position, shape_.kv_heads + head); }
  int first_seen_from(int position) const { return shape_.window > 0 ? std::max(position - shape_.window + 1, 0) : 0; }

  void end_step() {
    for (int i = 0; i < fresh_.rows(); ++i) std::ranges::copy(fresh_.row(i), in_ring(start_ + i).begin());
  }

 private:
  Floats in_ring(int position) const { return run(ring_, position % window_ring_tokens(shape_), fresh_.width); }

  AttentionShape shape_;
  int start_;
  Table fresh_;
  Floats ring_;
  std::vector<Floats> pages_;
};

void attend_head(ConstFloats query, History& history, int kv_head, int position, int last, float scale,
                 ConstFloats sink, Floats out) {
  const int first = history.first_seen_from(position);
  std::vector<float> scores;
  for (int i = first; i <= last; ++i) scores.push_back(dot(query, history.key(i, kv_head)) * scale);
  scores.insert(scores.end(), sink.begin(), sink.end());
  softmax(scores);
  for (int i = first; i <= last; ++i) add_scaled(out, scores[i - first], history.value(i, kv_head));
}

}  // namespace

void normalize_and_rotate(Floats head, const Norm& norm, const AttentionShape& shape, ConstFloats frequencies,
                          const RopePosition& position) {
  if (norm.weight != nullptr) rms_normalize(head, norm);
  const int pairs = shape.rotary_size / 2;
  for (int pair = 0; pair < pairs; ++pair) {
    const double angle = static_cast<float>(position[shape.rope_axis(pair)]) * frequencies[pair];
    const float cosine = static_cast<float>(std::cos(angle)) * shape.rotary_scale;
    const float sine = static_cast<float>(std::sin(angle)) * shape.rotary_scale;
    const int first = shape.adjacent_pairs ? 2 * pair : pair;
    const int second = first + (shape.adjacent_pairs ? 1 : pairs);
    const float x = head[first];
    const float y = head[second];
    head[first] = x * cosine - y * sine;
    head[second] = y * cosine + x * sine;
  }
}

Table attend(const Table& queries, const Table& projected, const AttentionWeights& weights, bool is_last,
             const Step& step, HostCache& cache, int threads) {
  const AttentionShape& shape = cache.shape().attention_layers.at(weights.layer);
  check_width(projected, shape.projected_width());
  if (&queries != &projected) check_width(queries, shape.query_width());
  const ConstFloats frequencies = shape.rotary_size > 0 ? values_of(weights.frequencies) : ConstFloats();
  const ConstFloats sinks = weights.sinks != nullptr ? values_of(weights.sinks) : ConstFloats();
  if (!sinks.empty() && std::ssize(sinks) != shape.heads)
    fail("{} heads cannot have {} sinks", shape.heads, sinks.size());
  Table out(projected.rows(), shape.output_width());
  for (const StepSequence& sequence : step.sequences) {
    History history(sequence, step, cache, weights.layer);
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.position + i;
      const ConstFloats fresh = projected.row(sequence.first_row + i).subspan(shape.query_width());
      std::copy(fresh.begin(), fresh.end(), history.token(position).begin());
      for (int head = 0; head < shape.kv_heads; ++head) {
        normalize_and_rotate(history.key(position, head), weights.key_norm, shape, frequencies,
                             rope_position(step, sequence, i));
        if (weights.value_norm.weight != nullptr) rms_normalize(history.value(position, head), weights.value_norm);
        if (cache.shape().kv_type == KvType::k8Bit) {
          round_to_8_bits(history.key(position, head));
          round_to_8_bits(history.value(position, head));
        }
      }
    }
    std::vector<int> last_seen;
    for_each_run(step, sequence, shape.window, [&](int first, int end, bool is_two_way) {
      for (int i = first; i < end; ++i) last_seen.push_back(sequence.position + (is_two_way ? end - 1 : i));
    });
    const auto attend_task = [&](int64_t task) {
      const int head = static_cast<int>(task / sequence.rows);
      const int i = static_cast<int>(task % sequence.rows);
      const int position = sequence.position + i;
      const ConstFloats inputs = run(queries.row(sequence.first_row + i), head, shape.query_width() / shape.heads);
      std::vector<float> query(inputs.begin(), inputs.begin() + shape.head_size);
      normalize_and_rotate(query, weights.query_norm, shape, frequencies, rope_position(step, sequence, i));
      const Floats result = run(out.row(sequence.first_row + i), head, shape.head_size);
      const ConstFloats sink = sinks.empty() ? sinks : sinks.subspan(head, 1);
      attend_head(query, history, head / (shape.heads / shape.kv_heads), position, last_seen[i], shape.score_scale,
                  sink, result);
      if (!shape.gated) return;
      for (int d = 0; d < shape.head_size; ++d) result[d] *= sigmoid(inputs[shape.head_size + d]);
    };
    const int64_t operations = int64_t{sequence.rows} * (sequence.position + sequence.rows) * shape.output_width();
    parallel_for(int64_t{sequence.rows} * shape.heads, attend_task, threads_for(operations, threads));
    if (is_last) history.end_step();
  }
  return out;
}

}  // namespace lockstep::reference
