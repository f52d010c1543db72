// The row of `bench --image`.
#include <algorithm>
#include <limits>

#include "bench/model_bench.h"
#include "bench/profile.h"
#include "engine/clock.h"
#include "engine/random_tokens.h"
#include "model/vision/image_encoder.h"
#include "model/vision/tower.h"

namespace lockstep {

std::string ModelBench::image(int side) {
  const Model& model = loaded_.model;
  if (model.tower == nullptr) throw Error(model.tower_obstacle);
  std::vector<Image> pictures;
  int tokens = 0;
  for (const ImageLayout::Picture& one : model.tower->kind->lay_out(model.tower->shape, {side, side}).pictures) {
    const std::vector<TokenId> bytes = RandomTokens(pictures.size(), 256).draw(3 * one.size.height * one.size.width);
    pictures.push_back({one.size.width, one.size.height, {bytes.begin(), bytes.end()}});
    const PatchGrid grid = model.tower->shape.grid_of(one.size);
    tokens += grid.patches() / (grid.group * grid.group);
  }
  const auto encode_all = [&] {
    const double start = steady_seconds();
    for (const Image& picture : pictures) {
      PictureEncoding encoding;
      loaded_.executor->image_encoder()->encode(picture, std::numeric_limits<double>::infinity(), encoding);
    }
    return steady_seconds() - start;
  };
  encode_all();
  std::vector<double> times(settings_.repetitions);
  std::ranges::generate(times, encode_all);
  std::ranges::sort(times);
  Profile profile;
  if (settings_.profile) {
    loaded_.backend->start_profile();
    encode_all();
    profile = {1, loaded_.backend->finish_profile()};
  }
  const double seconds = times[times.size() / 2];
  Json& row = json_["image"].emplace_back(Json{{"side", side}, {"tokens", tokens}, {"seconds", seconds}});
  return fmt::format("image {:>6} x {:<5} pixels {:>10} tokens {:>8.2f} ms\n", side, side, tokens, seconds * 1e3) +
         add_profile(profile, read_ceiling_, row);
}

}  // namespace lockstep
