#include <array>
#include <cstdio>

// After <cstdio>, which it uses without including.
#include <jpeglib.h>
// After that.
#include <jerror.h>

#include "base/error.h"
#include "image/codecs.h"

namespace lockstep {
namespace {

// Encoders write about ten. Each is a pass over the whole picture, however few its bytes.
constexpr int kMostScans = 100;
constexpr int kExifMarker = JPEG_APP0 + 1;
constexpr std::string_view kExifLabel{"Exif\0\0", 6};

[[noreturn]] void refuse(j_common_ptr decoder) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  decoder->err->format_message(decoder, message.data());
  fail("is a broken JPEG file: {}", message.data());
}

// libjpeg only warns where it fills in grey for missing data. Its other warnings are about harmless quirks.
void on_message(j_common_ptr decoder, int /*level*/) {
  const int code = decoder->err->msg_code;
  if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE) refuse(decoder);
}

void count_scans(j_common_ptr decoder) {
  if (reinterpret_cast<j_decompress_ptr>(decoder)->input_scan_number > kMostScans) {
    fail("is a JPEG file of more than {} scans", kMostScans);
  }
}

struct Reader {
  Reader() {
    decoder.err = jpeg_std_error(&errors);
    errors.error_exit = refuse;
    errors.emit_message = on_message;
    jpeg_create_decompress(&decoder);
    decoder.progress = &progress;
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { jpeg_destroy_decompress(&decoder); }

  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = count_scans};
  jpeg_decompress_struct decoder{};
};

// Files hold the inks inverted, as Photoshop does.
void cmyk_to_rgb(StoredImage& image) {
  const size_t pixels = image.pixels.size() / 4;
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    const int white = image.pixels[4 * pixel + 3];
    for (size_t channel = 0; channel < 3; ++channel) {
      image.pixels[3 * pixel + channel] = static_cast<uint8_t>((image.pixels[4 * pixel + channel] * white + 127) / 255);
    }
  }
  image.pixels.resize(3 * pixels);
}

}  // namespace

StoredImage decode_jpeg(std::string_view bytes, const SizeCheck& check_size) {
  Reader reader;
  jpeg_decompress_struct& decoder = reader.decoder;
  jpeg_mem_src(&decoder, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_save_markers(&decoder, kExifMarker, 0xFFFF);
  jpeg_read_header(&decoder, TRUE);
  check_size(decoder.image_width, decoder.image_height);
  StoredImage image{static_cast<int>(decoder.image_width), static_cast<int>(decoder.image_height)};
  for (jpeg_saved_marker_ptr marker = decoder.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (image.exif.empty() && data.starts_with(kExifLabel)) image.exif = data;
  }

  const bool is_cmyk = decoder.out_color_space == JCS_CMYK;
  if (!is_cmyk) decoder.out_color_space = JCS_RGB;
  jpeg_start_decompress(&decoder);
  const size_t row_bytes = size_t{decoder.output_width} * decoder.output_components;
  image.pixels.resize(row_bytes * image.height);
  while (decoder.output_scanline < decoder.output_height) {
    JSAMPROW row = &image.pixels[decoder.output_scanline * row_bytes];
    jpeg_read_scanlines(&decoder, &row, 1);
  }
  if (is_cmyk) cmyk_to_rgb(image);
  return image;
}

}  // namespace lockstep
