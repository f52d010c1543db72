#include "model/vision/resize.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace lockstep {
namespace {

double support_of(Resampling resampling) {
  if (resampling == Resampling::kLanczos) return 3;
  return resampling == Resampling::kBicubic ? 2 : 1;
}

double sinc(double x) { return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x); }

double filter(Resampling resampling, double x) {
  constexpr double kSlope = -0.5;  // of Keys' cubic at 1
  x = std::abs(x);
  if (x >= support_of(resampling)) return 0;
  if (resampling == Resampling::kLanczos) return sinc(x) * sinc(x / 3);
  if (resampling == Resampling::kBilinear) return 1 - x;
  return x < 1 ? ((kSlope + 2) * x - (kSlope + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * kSlope;
}

// Along one axis: which inputs each output sums, and their weights in fixed point.
class Taps {
 public:
  Taps(int inputs, int outputs, Resampling resampling) {
    const double scale = static_cast<double>(inputs) / outputs;
    const double support = support_of(resampling) * std::max(scale, 1.0);
    const double squeeze = 1 / std::max(scale, 1.0);
    std::vector<double> exact;
    for (int output = 0; output < outputs; ++output) {
      const double centre = scale * (output + 0.5);
      const int first = std::max(static_cast<int>(std::floor(centre - support + 0.5)), 0);
      const int end = std::min(static_cast<int>(std::floor(centre + support + 0.5)), inputs);
      runs_.push_back({first, end - first, exact.size()});
      double total = 0;
      for (int i = first; i < end; ++i) total += exact.emplace_back(filter(resampling, (i - centre + 0.5) * squeeze));
      std::for_each(exact.end() - (end - first), exact.end(), [&](double& weight) { weight /= total; });
    }
    // As many bits as leave the largest weight within 16.
    const double largest = std::ranges::max(exact);
    while (bits_ < kMostBits && std::lround(std::ldexp(largest, bits_ + 1)) <= INT16_MAX) ++bits_;
    for (const double weight : exact) weights_.push_back(static_cast<int16_t>(std::lround(std::ldexp(weight, bits_))));
  }

  int first(int output) const { return runs_[output].first; }
  int count(int output) const { return runs_[output].count; }
  const int16_t* weights(int output) const { return &weights_[runs_[output].first_weight]; }
  int32_t half() const { return 1 << (bits_ - 1); }
  uint8_t to_byte(int32_t sum) const { return static_cast<uint8_t>(std::clamp(sum >> bits_, 0, 255)); }

 private:
  static constexpr int kMostBits = 22;

  struct Run {
    int first;
    int count;
    size_t first_weight;
  };

  std::vector<Run> runs_;
  std::vector<int16_t> weights_;
  int bits_ = 0;
};

Image blank(int height, int width) { return {width, height, std::vector<uint8_t>(size_t{3} * height * width)}; }

Image resize_across(const Image& image, int width, Resampling resampling) {
  const Taps taps(image.width, width, resampling);
  Image out = blank(image.height, width);
  uint8_t* to = out.rgb.data();
  for (int64_t y = 0; y < image.height; ++y) {
    for (int x = 0; x < width; ++x) {
      const uint8_t* from = &image.rgb[3 * (y * image.width + taps.first(x))];
      const int16_t* weights = taps.weights(x);
      int32_t red = taps.half();
      int32_t green = red;
      int32_t blue = red;
      for (int left = taps.count(x); left > 0; --left, from += 3, ++weights) {
        red += from[0] * *weights;
        green += from[1] * *weights;
        blue += from[2] * *weights;
      }
      for (const int32_t sum : {red, green, blue}) *to++ = taps.to_byte(sum);
    }
  }
  return out;
}

Image resize_down(const Image& image, int height, Resampling resampling) {
  const Taps taps(image.height, height, resampling);
  Image out = blank(height, image.width);
  const int64_t line = int64_t{3} * image.width;
  std::vector<int32_t> sums;
  for (int y = 0; y < height; ++y) {
    sums.assign(line, taps.half());
    for (int tap = 0; tap < taps.count(y); ++tap) {
      const uint8_t* from = &image.rgb[(taps.first(y) + tap) * line];
      const int16_t weight = taps.weights(y)[tap];
      for (int64_t i = 0; i < line; ++i) sums[i] += from[i] * weight;
    }
    std::ranges::transform(sums, &out.rgb[y * line], [&](int32_t sum) { return taps.to_byte(sum); });
  }
  return out;
}

}  // namespace

Image resize(const Image& image, ImageSize size, Resampling resampling) {
  if (size.width == image.width)
    return size.height == image.height ? image : resize_down(image, size.height, resampling);
  Image narrowed = resize_across(image, size.width, resampling);
  if (size.height == image.height) return narrowed;
  return resize_down(narrowed, size.height, resampling);
}

Image crop(const Image& image, int top, int left, ImageSize size) {
  Image out = blank(size.height, size.width);
  for (int64_t y = 0; y < size.height; ++y) {
    std::copy_n(&image.rgb[3 * ((top + y) * image.width + left)], 3 * size.width, &out.rgb[3 * y * size.width]);
  }
  return out;
}

}  // namespace lockstep
