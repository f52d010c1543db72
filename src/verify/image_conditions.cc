// Conditions for prompts with pictures, which go through the model's vision tower.
#include <algorithm>
#include <cmath>

#include "engine/picture_span.h"
#include "engine/random_tokens.h"
#include "verify/verifier.h"

namespace lockstep {
namespace {

constexpr int kTextTokens = 6;
constexpr int kFewRows = 7;

// Noise, of about `tokens` tokens unless the tower takes only tiles.
EmbeddedSpan random_picture(const TowerShape& shape, int tokens, uint64_t seed) {
  const int most = std::min(tokens, shape.preprocessing.most_tokens);
  const int height = std::max(1, static_cast<int>(std::sqrt(most * 2 / 3)));
  const int tile = shape.preprocessing.tile_side;
  const ImageSize size =
      tile > 0 ? ImageSize{tile, tile} : ImageSize{height * shape.token_side(), most / height * shape.token_side()};
  const std::vector<TokenId> bytes = RandomTokens(seed, 256).draw(3 * size.height * size.width);
  EmbeddedSpan span = picture_span(shape, size, 0);
  span.hash = std::to_string(seed);
  span.picture = std::make_shared<Image>(Image{size.width, size.height, {bytes.begin(), bytes.end()}});
  return span;
}

// The request's settings, with a little of its text around each picture.
Request with_pictures(Request request, const std::vector<EmbeddedSpan>& pictures) {
  const std::vector<TokenId> text(request.prompt.begin(), request.prompt.begin() + kTextTokens);
  request.prompt = text;
  for (EmbeddedSpan span : pictures) {
    span.first = length(request.prompt);
    request.prompt.insert(request.prompt.end(), span.rows, text.front());
    request.prompt.insert(request.prompt.end(), text.begin(), text.end());
    request.spans.push_back(std::move(span));
  }
  return request;
}

}  // namespace

void Verifier::check_images(Executor& executor, const TowerShape& shape) {
  if (requests_.empty()) make_requests(executor.facts());
  const int tokens = options_.longest_prompt / 3;
  const std::array pictures{random_picture(shape, tokens / 2, options_.seed),
                            random_picture(shape, tokens, options_.seed + 1),
                            random_picture(shape, tokens, options_.seed + 2)};
  // The first two differ only in the pixels of their second picture.
  const std::array requests{with_pictures(short_request(0), {pictures[0], pictures[1]}),
                            with_pictures(short_request(0), {pictures[0], pictures[2]}),
                            with_pictures(short_request(1), {pictures[1]})};
  if (length(requests[0].prompt) + options_.reply_tokens > executor.facts().context) {
    return pass_over("images", "two pictures do not fit the context; raise --longest-prompt");
  }
  const EngineOptions cached{.speculation = Speculation::kOff};
  const EngineOptions plain{.prefix_cache = false, .speculation = Speculation::kOff, .overlap_steps = false};
  const std::array texts{requests_[2], requests_[3]};
  Baseline baseline;
  for (const std::span<const Request> kind : {std::span<const Request>(requests), {texts}}) {
    for (const Request& request : kind) {
      Trial alone(executor, plain, baseline);
      alone.run(Trial::kUncompared, request);
      baseline.push_back(alone.observed());
    }
  }
  const auto add_all = [&](Trial& trial) {
    for (int index = 0; index < length(requests); ++index) trial.add(index, requests.at(index));
  };

  Trial control(executor, plain, baseline);
  control.run(0, requests[1]);
  listener_({"image control", control.difference().empty() ? Verdict::kDidNotOccur : Verdict::kSame, control.compared(),
             "other pixels of the same size give other logits"});

  // Steps this small let the tower run only a few layers between two tokens of the replies.
  for (const int rows : {0, kFewRows}) {
    EngineOptions options = plain;
    options.step_rows = rows;
    options.overlap_steps = true;
    Trial trial(executor, options, baseline);
    for (int index = 0; index < length(texts); ++index) trial.add(length(requests) + index, texts.at(index));
    while (trial.statistics().generated_tokens == 0) trial.step();
    add_all(trial);
    trial.finish();
    const EngineStatistics seen = trial.statistics();
    conclude(rows == 0 ? "images under load" : "images in chunks", trial,
             seen.encoded_pictures >= 3 && seen.mixed_steps > 0,
             fmt::format("{} pictures encoded beside replies; steps of up to {} rows", seen.encoded_pictures,
                         seen.most_rows_in_step));
  }

  Trial again(executor, cached, baseline);
  for (const int index : {0, 1, 2, 0}) again.run(index, requests.at(index));
  const EngineStatistics seen = again.statistics();
  conclude("cached images", again, seen.encoded_pictures == length(pictures) && seen.cached_prompt_tokens > 0,
           fmt::format("7 pictures, {} encoded; {} tokens cached", seen.encoded_pictures, seen.cached_prompt_tokens));

  EngineOptions small = cached;
  small.step_rows = std::max(kFewRows, pictures[1].rows / 2);
  Trial preempted(executor, small, baseline);
  add_all(preempted);
  for (int round = 0; round < 6; ++round) {
    for (int step = 0; step <= round; ++step) preempted.step();
    preempted.scheduler().preempt_youngest();
  }
  preempted.finish();
  conclude("preempted images", preempted, preempted.statistics().preemptions > 0,
           fmt::format("{} preemptions", preempted.statistics().preemptions));
}

}  // namespace lockstep
