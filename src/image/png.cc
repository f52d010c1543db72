#include <png.h>

#include <cstring>

#include "base/error.h"
#include "image/codecs.h"

namespace lockstep {
namespace {

void read_bytes(png_structp png, png_bytep to, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) png_error(png, "it is cut short");
  std::memcpy(to, rest.data(), count);
  rest.remove_prefix(count);
}

struct Reader {
  Reader()
      : png(png_create_read_struct(
            PNG_LIBPNG_VER_STRING, nullptr,
            [](png_structp, const char* message) { fail("is a broken PNG file: {}", message); },
            [](png_structp, const char*) {})),
        info(png_create_info_struct(png)) {}
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }

  png_structp png;
  png_infop info;
};

}  // namespace

StoredImage decode_png(std::string_view bytes, const SizeCheck& check_size) {
  const Reader reader;
  const auto [png, info] = std::pair(reader.png, reader.info);
  png_set_read_fn(png, &bytes, read_bytes);
  // Compressed text and profiles are of no use here, and could be far larger than the file.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, reinterpret_cast<png_const_bytep>("zTXt\0iTXt\0iCCP"), 3);
  png_read_info(png, info);
  check_size(png_get_image_width(png, info), png_get_image_height(png, info));
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_gray_to_rgb(png);
  png_set_interlace_handling(png);
  png_read_update_info(png, info);

  StoredImage image{static_cast<int>(png_get_image_width(png, info)), static_cast<int>(png_get_image_height(png, info)),
                    png_get_channels(png, info)};
  const size_t row_bytes = png_get_rowbytes(png, info);
  image.pixels.resize(row_bytes * image.height);
  std::vector<png_bytep> rows(image.height);
  for (size_t row = 0; row < rows.size(); ++row) rows[row] = &image.pixels[row * row_bytes];
  png_read_image(png, rows.data());
  png_read_end(png, info);

  png_uint_32 exif_bytes = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &exif_bytes, &exif) != 0) image.exif.assign(exif, exif + exif_bytes);
  return image;
}

}  // namespace lockstep
