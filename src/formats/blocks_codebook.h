#pragma once

// Blocks whose codes index a table of levels. traits.h describes the interface.

#include <cstdint>
#include <span>
#include <string_view>

#include "formats/blocks_linear.h"
#include "formats/dtype.h"
#include "formats/scalars.h"

namespace lockstep {

// The levels -127 -104 -83 -65 -49 -35 -22 -10 and 1 13 25 38 53 69 89 113, a byte each, need no memory this way.
LOCKSTEP_HOST_DEVICE constexpr int iq4_level(int code) {
  const uint64_t levels = code < 8 ? 0xF6EADDCFBFAD9881 : 0x7159453526190D01;
  return signed_byte(static_cast<int>((levels >> (code % 8 * 8)) & 255));
}

// [f16 scale | 16 bytes of nibbles]
template <>
struct Traits<DType::kIQ4_NL> : GgufBlock<ScaleKind::kF16> {
  static constexpr std::string_view kName = "IQ4_NL";
  static constexpr GgufFacts kGguf = {.tensor_type = 20, .file_type = 25};
  static constexpr int kValues = 32, kBytes = 18, kGroup = 32, kBits = 4, kScaleAt = 0;
  static constexpr float kRandomRms = 67.4F;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<16>(block + 2, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return iq4_level(code); }
};

// [f16 scale | 2 bytes of high scale bits | 4 bytes of low ones | 128 bytes of nibbles]
template <>
struct Traits<DType::kIQ4_XS> : GgufBlock<ScaleKind::kTwoLevel> {
  static constexpr std::string_view kName = "IQ4_XS";
  static constexpr GgufFacts kGguf = {.tensor_type = 23, .file_type = 30, .fallback = DType::kIQ4_NL};
  static constexpr int kValues = 256, kBytes = 136, kGroup = 32, kBits = 4, kScaleAt = 0;
  static constexpr float kRandomRms = 1245;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<16>(block + 8, i); }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return iq4_level(code); }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    const int high = (load_unaligned<uint16_t>(block + 2) >> (2 * group)) & 3;
    return (split_nibble<1>(block + 4, group) | (high << 4)) - 32;
  }
};

// The format's 512 patterns of four magnitudes. Octal digit j, from the right, stands for magnitude 2 * digit + 1.
LOCKSTEP_HOST_DEVICE inline int iq3_pattern(int index) {
  static constexpr uint16_t kPatterns[512] = {
      00000, 00001, 00002, 00005, 00007, 00010, 00011, 00012, 00014, 00016, 00020, 00021, 00025, 00033, 00040, 00042,
      00045, 00047, 00051, 00053, 00060, 00062, 00071, 00074, 00077, 00100, 00101, 00102, 00104, 00110, 00111, 00115,
      00120, 00123, 00127, 00131, 00135, 00144, 00161, 00165, 00172, 00200, 00201, 00205, 00207, 00210, 00213, 00216,
      00221, 00225, 00230, 00234, 00242, 00245, 00247, 00251, 00253, 00270, 00273, 00303, 00311, 00315, 00320, 00322,
      00331, 00333, 00336, 00344, 00350, 00352, 00367, 00371, 00375, 00400, 00413, 00417, 00421, 00424, 00432, 00440,
      00443, 00451, 00470, 00502, 00504, 00520, 00522, 00526, 00533, 00541, 00545, 00547, 00566, 00573, 00606, 00611,
      00613, 00631, 00652, 00671, 00700, 00702, 00704, 00720, 00722, 00726, 00733, 00750, 00754, 01000, 01001, 01002,
      01004, 01010, 01011, 01013, 01015, 01017, 01020, 01022, 01031, 01034, 01036, 01054, 01056, 01061, 01072, 01100,
      01101, 01103, 01106, 01110, 01114, 01121, 01130, 01133, 01141, 01150, 01152, 01170, 01176, 01200, 01212, 01215,
      01217, 01220, 01224, 01232, 01240, 01243, 01255, 01260, 01272, 01301, 01304, 01307, 01310, 01313, 01321, 01327,
      01330, 01334, 01341, 01362, 01370, 01403, 01405, 01412, 01414, 01431, 01433, 01442, 01446, 01450, 01454, 01501,
      01510, 01513, 01521, 01530, 01532, 01551, 01620, 01624, 01627, 01644, 01646, 01701, 01703, 01710, 01712, 01721,
      01735, 01741, 01762, 01770, 02000, 02001, 02003, 02005, 02007, 02010, 02012, 02014, 02016, 02021, 02023, 02027,
      02030, 02032, 02041, 02043, 02045, 02050, 02052, 02067, 02070, 02073, 02075, 02100, 02102, 02110, 02113, 02117,
      02122, 02125, 02131, 02134, 02142, 02151, 02201, 02204, 02207, 02221, 02223, 02230, 02237, 02241, 02253, 02257,
      02271, 02274, 02300, 02302, 02305, 02311, 02322, 02324, 02331, 02333, 02342, 02350, 02366, 02401, 02407, 02420,
      02423, 02432, 02435, 02441, 02472, 02475, 02504, 02511, 02522, 02537, 02540, 02553, 02570, 02600, 02602, 02607,
      02621, 02655, 02661, 02705, 02711, 02726, 02730, 02743, 02750, 03002, 03011, 03013, 03015, 03017, 03022, 03031,
      03033, 03035, 03042, 03044, 03047, 03051, 03063, 03071, 03101, 03103, 03105, 03114, 03121, 03123, 03140, 03160,
      03172, 03176, 03200, 03212, 03220, 03232, 03234, 03250, 03301, 03310, 03314, 03321, 03323, 03327, 03330, 03341,
      03343, 03347, 03355, 03373, 03403, 03411, 03416, 03422, 03431, 03452, 03460, 03464, 03501, 03510, 03512, 03525,
      03532, 03544, 03556, 03573, 03616, 03641, 03701, 03703, 03720, 03722, 03735, 04000, 04004, 04012, 04020, 04024,
      04027, 04032, 04041, 04050, 04070, 04102, 04107, 04111, 04113, 04122, 04130, 04135, 04143, 04151, 04155, 04201,
      04203, 04210, 04215, 04221, 04233, 04240, 04257, 04262, 04270, 04304, 04311, 04313, 04320, 04322, 04331, 04335,
      04400, 04402, 04424, 04437, 04440, 04471, 04505, 04507, 04521, 04562, 04613, 04634, 04660, 04710, 04715, 04730,
      04743, 04751, 05002, 05010, 05014, 05022, 05040, 05044, 05047, 05052, 05066, 05074, 05101, 05103, 05105, 05112,
      05121, 05132, 05172, 05200, 05211, 05223, 05230, 05236, 05253, 05302, 05307, 05310, 05327, 05344, 05351, 05365,
      05373, 05401, 05404, 05420, 05432, 05446, 05512, 05526, 05551, 05553, 05642, 05702, 05704, 05722, 06011, 06013,
      06015, 06031, 06033, 06060, 06100, 06120, 06127, 06164, 06212, 06234, 06242, 06255, 06262, 06270, 06300, 06314,
      06321, 06340, 06425, 06443, 06462, 06500, 06503, 06534, 06560, 06605, 06640, 06711, 06713, 07000, 07004, 07007,
      07020, 07022, 07036, 07040, 07054, 07062, 07102, 07111, 07124, 07143, 07145, 07201, 07204, 07210, 07216, 07221,
      07230, 07251, 07302, 07332, 07335, 07353, 07401, 07405, 07413, 07420, 07450, 07522, 07542, 07602, 07631, 07700,
  };
  return kPatterns[index];
}

// [f16 scale | 64 pattern indices | their 64 ninth bits | 256 signs | eight 4-bit scales]
template <>
struct Traits<DType::kIQ3_S> : GgufBlock<ScaleKind::kTwoLevel> {
  static constexpr std::string_view kName = "IQ3_S";
  static constexpr GgufFacts kGguf = {.tensor_type = 21, .file_type = 26, .fallback = DType::kIQ4_NL};
  static constexpr int kValues = 256, kBytes = 110, kGroup = 32, kBits = 4, kScaleAt = 0;
  static constexpr float kRandomRms = 138;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    const int pattern = iq3_pattern(block[2 + i / 4] | (bit_at(block + 66, i / 4) << 8));
    const int digit = (pattern >> (i % 4 * 3)) & 7;
    return bit_at(block + 74, i) != 0 ? 7 - digit : 8 + digit;
  }
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) { return 2 * code - 15; }
  LOCKSTEP_HOST_DEVICE static int scale_code(const uint8_t* block, int group) {
    return 1 + 2 * split_nibble<1>(block + 106, group);
  }
};

// [4 unsigned E4M3 scales | 4 runs of 8 bytes of E2M1 codes]
template <>
struct Traits<DType::kNvfp4> : GgufBlock<ScaleKind::kE4m3> {
  static constexpr std::string_view kName = "NVFP4";
  static constexpr GgufFacts kGguf = {.tensor_type = 40, .file_type = 39, .fallback = DType::kQ8_0};
  static constexpr int kValues = 64, kBytes = 36, kGroup = 16, kBits = 4;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<8>(block + 4, i); }
  // Twice the E2M1 value.
  LOCKSTEP_HOST_DEVICE static constexpr int level(int code) {
    const int magnitude = static_cast<int>((0xC8643210U >> (code % 8 * 4)) & 15);
    return code < 8 ? magnitude : -magnitude;
  }
  // As in ggml, the byte 0x7F means zero and the sign bit is ignored.
  LOCKSTEP_HOST_DEVICE static uint8_t scale_code(const uint8_t* block, int group) {
    return block[group] == 0x7F ? 0 : block[group] & 0x7F;
  }
  static void quantize(std::span<const float> values, uint8_t* block);
};

using Nvfp4 = Traits<DType::kNvfp4>;

}  // namespace lockstep
