#include "session/image_prompts.h"

#include <algorithm>
#include <utility>

#include "base/sha256.h"
#include "engine/picture_span.h"
#include "engine/token_span.h"
#include "model/vision/tower.h"
#include "session/loaded_model.h"

namespace lockstep {
namespace {

void add_pixels(const Image& image, const ImageLayout& layout, Resampling resampling, std::span<EmbeddedSpan> spans) {
  Image resized;
  const Image* whole = &image;
  for (const ImageSize size : layout.resizes) {
    resized = resize(*std::exchange(whole, &resized), size, resampling);
  }
  for (size_t index = 0; index < layout.pictures.size(); ++index) {
    const auto& [before, size, corner] = layout.pictures[index];
    Image picture = corner ? crop(*whole, corner->height, corner->width, size) : resize(*whole, size, resampling);
    const std::string_view bytes(reinterpret_cast<const char*>(picture.rgb.data()), picture.rgb.size());
    spans[index].hash = fmt::format("{}x{}-{}", size.width, size.height, sha256_hex(bytes));
    spans[index].picture = std::make_shared<Image>(std::move(picture));
  }
}

ImageLayout lay_out(const Tower& tower, const Image& image, size_t index) try {
  if (std::min(image.width, image.height) < 1 || std::ssize(image.rgb) != int64_t{3} * image.width * image.height) {
    fail<UsageError>("it has {} bytes", image.rgb.size());
  }
  return tower.kind->lay_out(tower.shape, {image.height, image.width});
} catch (const UsageError& error) {
  fail<UsageError>("the model cannot take image {}, of {} x {} pixels: {}", index + 1, image.width, image.height,
                   error.what());
}

}  // namespace

ImagePrompts::ImagePrompts(const LoadedModel& loaded, Tokenizer tokenizer)
    : tower_(loaded.model.tower), tokenizer_(std::move(tokenizer)), obstacle_(loaded.model.tower_obstacle) {
  if (tower_ == nullptr) {
    if (obstacle_.empty()) obstacle_ = loaded.model.name + " takes no images";
    return;
  }
  placeholder_ = tower_->kind->placeholder;
  if (!tokenizer_.find_added(placeholder_)) {
    obstacle_ = fmt::format("{} takes no images: its tokenizer lacks {}", loaded.model.name, placeholder_);
  }
}

void ImagePrompts::expand(std::span<const std::shared_ptr<const Image>> images, int context, Request& request) const {
  if (!obstacle_.empty()) throw UsageError(obstacle_);
  const TokenId placeholder = tokenizer_.find_added(placeholder_).value_or(0);
  if (const int64_t places = std::ranges::count(request.prompt, placeholder); places != std::ssize(images)) {
    fail<UsageError>("the prompt must have one {} for each image, but has {} for {}", placeholder_, places,
                     images.size());
  }
  std::vector<TokenId> prompt;
  std::vector<EmbeddedSpan> spans;
  std::vector<ImageLayout> layouts;
  const auto add_text = [&](const std::string& text) {
    const std::vector<TokenId> tokens = tokenizer_.encode(text, {.add_special = false});
    prompt.insert(prompt.end(), tokens.begin(), tokens.end());
  };
  for (const TokenId token : request.prompt) {
    if (token != placeholder) {
      prompt.push_back(token);
      continue;
    }
    if (length(prompt) > context) throw ContextOverflow(length(prompt), context, ContextOverflow::Count::kAtLeast);
    layouts.push_back(lay_out(*tower_, *images[layouts.size()], layouts.size()));
    for (const ImageLayout::Picture& picture : layouts.back().pictures) {
      add_text(picture.before);
      spans.push_back(picture_span(tower_->shape, picture.size, length(prompt)));
      prompt.insert(prompt.end(), spans.back().rows, placeholder);
    }
    add_text(layouts.back().after);
  }
  if (length(prompt) > context) throw ContextOverflow(length(prompt), context);

  std::span<EmbeddedSpan> rest = spans;
  for (size_t index = 0; index < images.size(); ++index) {
    add_pixels(*images[index], layouts[index], tower_->shape.preprocessing.resampling, rest);
    rest = rest.subspan(layouts[index].pictures.size());
  }
  request.prompt = std::move(prompt);
  request.spans = std::move(spans);
}

}  // namespace lockstep
