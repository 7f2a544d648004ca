// NF4, the NormalFloat of QLoRA (Dettmers et al., 2023): two nibbles to a byte, the even element
// low, under float32 scales. A nibble names one of 16 levels from -1 to 1, which lie at quantiles
// of a normal distribution. No 16-bit float holds them.
#pragma once

#include "formats/scale_coding.h"
#include "tightbit/format.h"

namespace tightbit {

struct Nf4 {
  static constexpr Format kFormat{.name = "nf4",
                                  .data_dtype = DType::uint8,
                                  .block_size = 2,
                                  .default_block = {1, 64},
                                  .is_weight_only = true};
  static constexpr ScaleCoding kScaleCoding = ScaleCoding::float32;
  static constexpr int kCodeBits = 4;
  static constexpr float kQMax = 1.0F;
  static constexpr bool kIsInteger = false;
  static constexpr int kCodes = 16;
  static constexpr uint8_t kZeroCode = 7;

  struct Levels {
    float of[kCodes] = {-1.0F,        -0.6961928F,  -0.52507305F,  -0.3949175F,
                        -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                        0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                        0.44070983F,  0.562617F,    0.72295684F,   1.0F};
  };

  /// For a code that is known at compile time.
  TB_HD static constexpr float level(int code) { return Levels{}.of[code]; }

  /// Calls `visitor(boundary, level)` for each level but the first, in order. Anything above the
  /// boundary is nearer to that level than to the one before.
  TB_CALLS_EITHER_SIDE
  template <int Code = 1, class Visitor>
  TB_HD static void for_each_boundary(const Visitor& visitor) {
    constexpr float kLevel = level(Code);
    constexpr float kBoundary = 0.5F * (level(Code - 1) + kLevel);
    visitor(kBoundary, kLevel);
    if constexpr (Code + 1 < kCodes) for_each_boundary<Code + 1>(visitor);
  }

  /// A NaN gets the code of zero.
  TB_HD static uint8_t encode(float quotient, int32_t /*zero_point*/) {
    int code = 0;
    for_each_boundary([&](float boundary, float /*level*/) { code += quotient > boundary; });
    return is_nan(quotient) ? kZeroCode : static_cast<uint8_t>(code);
  }

  TB_HD static float decode(uint8_t code) {
    static constexpr Levels kLevels{};
    return kLevels.of[code % kCodes];
  }
};

}  // namespace tightbit
