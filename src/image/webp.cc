#include <webp/demux.h>

#include <memory>

#include "base/error.h"
#include "image/codecs.h"

namespace lockstep {

// The decoder of animations reads still pictures too.
StoredImage decode_webp(std::string_view bytes, const SizeCheck& check_size) {
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> file(WebPDemux(&data), WebPDemuxDelete);
  if (!file) fail("is a broken WebP file");
  const uint32_t width = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH);
  const uint32_t height = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT);
  check_size(width, height);

  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> frames(WebPAnimDecoderNew(&data, nullptr),
                                                                            WebPAnimDecoderDelete);
  uint8_t* canvas = nullptr;
  int milliseconds = 0;
  if (!frames || WebPAnimDecoderGetNext(frames.get(), &canvas, &milliseconds) == 0) fail("is a broken WebP file");
  StoredImage image{static_cast<int>(width), static_cast<int>(height), 4};
  image.pixels.assign(canvas, canvas + size_t{width} * height * 4);
  if (WebPChunkIterator exif; WebPDemuxGetChunk(file.get(), "EXIF", 1, &exif) != 0) {
    image.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
  }
  return image;
}

}  // namespace lockstep
