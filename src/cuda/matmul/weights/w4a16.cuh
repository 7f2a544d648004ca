// Scheme::w4a16: packed 4-bit codes to scaled 16-bit operands. One load fetches a lane's share of a
// fragment. A word of E2M1 then takes 8 integer operations and 4 products, one of INT4 takes 5 and
// 8, or in the commonest case 5 and 4, and one of NF4 21 and 4, or with a table 4, 4 loads and 4.
#pragma once

#include "cuda/matmul/weights/multipliers.cuh"
#include "cuda/matmul/weights/nf4_table.h"

namespace tightbit::cuda {

/// The four registers in a word of Fragments::w4a16_e2m1, each Nibbles::kE2m1Factor times too
/// small.
template <class Half>
TB_DEVICE void spread_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint32_t kMask = Nibbles<BFloat16>::kE2m1Mask;
  // After the rotation the last pair has bits 0, 1, 3 and 4. This sends them to 7, 8, 15 and 6, and
  // its partial products do not overlap.
  constexpr uint32_t kLeftOver = 0x1BU * kBothHalves;
  constexpr uint32_t kGather = 1U << 7 | 1U << 12 | 1U << 2;
  const uint32_t rotated = __funnelshift_l(word, word, 6);
  pairs[0] = word & kMask;
  pairs[1] = (word << 3) & kMask;
  pairs[2] = rotated & kMask;
  pairs[3] = ((rotated & kLeftOver) * kGather) & kMask;
  if constexpr (std::is_same_v<Half, Float16>) {
    constexpr uint32_t kAndShifted =
        1U + (1U << (Nibbles<Float16>::kE2m1Shift - Nibbles<BFloat16>::kE2m1Shift));
#pragma unroll
    for (uint32_t& pair : pairs) pair = (pair * kAndShifted) & Nibbles<Float16>::kE2m1Mask;
  }
}

/// The four registers in a word of Fragments::w4a16_uint4. Each nibble stays where it is in its
/// byte, so that those of the lower row are 16 times too large. The byte counts from
/// Nibbles::kCounters in float16, and from zero, in steps of 2^-133, in bfloat16.
template <class Half>
TB_DEVICE void spread_uint4(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint32_t kFirst = Nibbles<Half>::kIsFloat16 ? Nibbles<Half>::kCounters : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = ptx::mask_and_set(word >> (i / 2 * 8), 0xFU * kBothHalves << (i % 2 * 4), kFirst);
}

/// One byte of each of eight of NF4's levels, once they are rounded to `Half`.
template <class Half>
consteval uint64_t nf4_bytes(int first_code, int byte) {
  constexpr int kDropped = kFloatMantissaBits - Nibbles<Half>::kMantissaBits;
  constexpr uint32_t kRebias = uint32_t{kFloatBias - Nibbles<Half>::kBias} << kFloatMantissaBits;
  uint64_t bytes = 0;
  for (int i = 0; i < 8; ++i) {
    // Each level is zero or normal, and none is a tie.
    const float level = Nf4::level(first_code + i);
    const uint32_t rounded = bits_of(level < 0 ? -level : level) - kRebias + (1U << (kDropped - 1));
    const uint32_t half = level == 0 ? 0 : rounded >> kDropped | (level < 0 ? 0x8000U : 0);
    bytes |= uint64_t{half >> (8 * byte) & 0xFFU} << (8 * i);
  }
  return bytes;
}

/// The four registers in a word of Fragments::w4a16_nf4. A lookup takes eight bytes, so each byte
/// of a level is looked up in both halves of its table, and a code's top bit chooses.
template <class Half>
TB_DEVICE void spread_nf4(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint64_t kTables[2][2] = {{nf4_bytes<Half>(0, 0), nf4_bytes<Half>(8, 0)},
                                      {nf4_bytes<Half>(0, 1), nf4_bytes<Half>(8, 1)}};
  const uint32_t entries = word & 0x77777777U;
  const uint32_t choices = ptx::mask_and_set(word >> 1, 0x44444444U, 0x32103210U);
#pragma unroll
  for (int four = 0; four < 2; ++four) {
    const auto among = [&](uint64_t table) {
      return ptx::look_up_bytes(static_cast<uint32_t>(table), static_cast<uint32_t>(table >> 32),
                                entries >> (16 * four));
    };
    const uint32_t choice = choices >> (16 * four);
    const uint32_t low = ptx::look_up_bytes(among(kTables[0][0]), among(kTables[0][1]), choice);
    const uint32_t high = ptx::look_up_bytes(among(kTables[1][0]), among(kTables[1][1]), choice);
    pairs[2 * four] = __byte_perm(low, high, 0x5140);
    pairs[2 * four + 1] = __byte_perm(low, high, 0x7362);
  }
}

/// See kNf4TableBytes.
template <class Half>
struct Nf4Table {
  static constexpr uint32_t kRowBytes = kNf4TableBytes / 256;

  /// For `threads` threads, in whole warps.
  TB_DEVICE static void fill(uint8_t* table, int threads) {
    constexpr int kRowPieces = kRowBytes / sizeof(uint4);
    uint32_t pairs[4];
    spread_nf4<Half>(lane_index() % 16, pairs);
    const uint32_t level = pairs[0] & 0xFFFFU;
#pragma unroll 4
    for (int i = threadIdx.x; i < 256 * kRowPieces; i += threads) {
      const uint32_t pair = __shfl_sync(kAllLanes, level, i / kRowPieces % 16) |
                            __shfl_sync(kAllLanes, level, i / kRowPieces / 16) << 16;
      reinterpret_cast<uint4*>(table)[i] = {pair, pair, pair, pair};
    }
  }

  /// `own` is the lane's place in the first row. One dot product makes each address.
  TB_DEVICE static void spread(uint32_t word, SharedAddress own, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = ptx::load_shared<uint32_t>(__dp4a(word, kRowBytes << (8 * i), own));
  }
};

/// With `HasTable`, an NF4 weight needs `use_table`.
template <class Half, int StageK, bool HasTable = false>
class W4A16Decoder {
 public:
  /// The coding tells the format: float32 is NF4's. `Steps` MMAs share a scale. `OneFma` is for
  /// INT4 with no zero points, all in bfloat16: 8 times a scale is exact, so one multiply-add takes
  /// out the origin and scales.
  template <ScaleCoding Coding, int Steps, bool OneFma = false>
  struct Variant {};

  W4A16Decoder() = default;
  TB_DEVICE W4A16Decoder(const Matmul& product, const WarpPlace& place)
      : coding_(product.w.block_scale.entries.coding),
        block_(static_cast<int>(product.w.block_scale.block_columns)),
        has_zero_points_(product.w.zero_point.present()) {
    const FragmentStage stage{place.channels / fragments::kTileRows, StageK};
    codes_ = stage.lane_codes(place.row, lane_index());
    // A lane reads the column of one of the fragment's blocks.
    const int columns = FragmentStage::whole_blocks(product.w, kFragmentK);
    const int entry = place.row / kTableGroup * stage.panel_entries(product.w) +
                      (lane_index() & max(columns - 1, 0)) * kTableGroup + place.row % kTableGroup +
                      accumulator_row(0);
    fragment_entries_ = columns * kTableGroup;
    scales_ = stage.scales() + entry * product.w.block_scale.entries.bytes();
    zero_points_ = stage.zero_points() + entry;

    // Codes that are far too small get multipliers at the top of the type's range. So do NF4's
    // levels in float16, where the least would otherwise end among the subnormals.
    const bool are_small = is_e2m1() || is_one_fma() || (kIsFloat16 && is_nf4());
    factors_ = RowFactors(are_small || kIsFloat16 ? product.w.normalizers : nullptr, product.n,
                          place, are_small ? Nibbles<Half>::kE2m1Factor : 2 * kFloat16Normalizer,
                          kIsFloat16 ? 0.0F : 1.0F);
  }

  TB_DEVICE void use_table(SharedAddress table) {
    zero_points_ = table + lane_index() * sizeof(uint32_t);
  }

  template <class Visitor>
  TB_DEVICE void visit(const Visitor& visitor) const {
    using enum ScaleCoding;
    if (coding_ == e4m3) return visitor(Variant<e4m3, 1>{});
    if (coding_ == e8m0) return visitor(Variant<e8m0, 2>{});
    if (is_nf4()) return visitor(Variant<float32, kSteps>{});
    if constexpr (!kIsFloat16) {
      if (is_one_fma()) {
        return block_ < kFragmentK ? visitor(Variant<bfloat16, 2, true>{})
                                   : visitor(Variant<bfloat16, kSteps, true>{});
      }
    }
    if (block_ < kFragmentK) {
      return coding_ == float16 ? visitor(Variant<float16, 2>{}) : visitor(Variant<bfloat16, 2>{});
    }
    return coding_ == float16 ? visitor(Variant<float16, kSteps>{})
                              : visitor(Variant<bfloat16, kSteps>{});
  }

  /// A lane's codes, and the scales and zero points of its two rows in one of the blocks.
  struct Raw {
    uint32_t words[kSteps];
    uint32_t scales[2];
    uint32_t zero_points[2] = {kNibbleOrigin, kNibbleOrigin};
  };

  template <ScaleCoding Coding, int Steps, bool OneFma>
  [[nodiscard]] TB_DEVICE Raw load(Variant<Coding, Steps, OneFma> /*variant*/, SharedAddress stage,
                                   int part) const {
    using Scale =
        std::conditional_t<kIsInt4<Coding>, uint16_t,
                           std::conditional_t<Coding == ScaleCoding::float32, uint32_t, uint8_t>>;
    const int entries = part * (Steps == kSteps ? fragment_entries_ : kSteps / Steps * kTableGroup);
    Raw raw;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int entry = entries + 8 * half;
      raw.scales[half] = ptx::load_shared<Scale>(stage + scales_ + entry * sizeof(Scale));
      if (kIsInt4<Coding> && !OneFma && has_zero_points_)
        raw.zero_points[half] = ptx::load_shared<uint8_t>(stage + zero_points_ + entry);
    }
    ptx::load_shared_words(raw.words, stage + codes_ + part * fragments::kTileBytes);
    return raw;
  }

  template <ScaleCoding Coding, int Steps, bool OneFma>
  TB_DEVICE void decode(Variant<Coding, Steps, OneFma> /*variant*/, const Raw& raw,
                        int /*next_fragment*/, uint32_t (&a)[kSteps][4]) const {
    const auto own = Multipliers<Half, Coding>::of(
        factors_.apply(widen_scales<Coding>(raw.scales[0], raw.scales[1])));
    const uint32_t own_origins = origins_of(raw.zero_points[0] | raw.zero_points[1] << 16);

#pragma unroll
    for (int block = 0; block < kSteps / Steps; ++block) {
      const auto multipliers = Steps == kSteps ? own : own.of_lane(block);
      uint32_t origins = own_origins;
      if constexpr (OneFma) {
        constexpr uint32_t kNegatedOrigins =
            0x8000U * kBothHalves | kNibbleOrigin | kNibbleOrigin << 20;
        origins = ptx::multiply_pairs<Half>(multipliers.leading, kNegatedOrigins);
      } else if constexpr (kIsInt4<Coding> && Steps != kSteps) {
        origins = from_quad(own_origins, block);
      }
#pragma unroll
      for (int step = block * Steps; step < (block + 1) * Steps; ++step) {
        if constexpr (kIsInt4<Coding>) {
          spread_uint4<Half>(raw.words[step], a[step]);
        } else if constexpr (Coding == ScaleCoding::float32 && HasTable) {
          Nf4Table<Half>::spread(raw.words[step], zero_points_, a[step]);
        } else if constexpr (Coding == ScaleCoding::float32) {
          spread_nf4<Half>(raw.words[step], a[step]);
        } else {
          spread_e2m1<Half>(raw.words[step], a[step]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t& pair = a[step][i];
          if constexpr (kIsInt4<Coding>) {
            pair = ptx::multiply_add_pairs<Half>(
                pair, ptx::repeat_half(OneFma ? multipliers.leading : kPlaces, i % 2),
                ptx::repeat_half(origins, i % 2));
          }
          if constexpr (!OneFma) pair = multipliers.times(pair, i % 2);
        }
      }
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (&acc)[Count]) const {
    constexpr float kSmall = Nibbles<Half>::kE2m1Factor;
    factors_.restore(acc, is_e2m1() || is_one_fma() ? kSmall : 1.0F);
    if (kIsFloat16 || is_e2m1() || is_nf4()) return;
    // What is left of the 2^133.
    const float rests[2] = {is_one_fma() ? 0x1p7F : 0x1p6F, is_one_fma() ? 0x1p3F : 0x1p6F};
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] *= rests[i / 2 % 2];
  }

 private:
  static constexpr bool kIsFloat16 = Nibbles<Half>::kIsFloat16;
  /// What brings each row's nibbles to one size: 1 and 2^-4 in float16, 2^127 and 2^123 in
  /// bfloat16.
  static constexpr uint32_t kPlaces = kIsFloat16 ? 0x2C003C00U : 0x7D007F00U;

  template <ScaleCoding Coding>
  static constexpr bool kIsInt4 = Coding == ScaleCoding::float16 || Coding == ScaleCoding::bfloat16;

  [[nodiscard]] TB_DEVICE bool is_nf4() const { return coding_ == ScaleCoding::float32; }
  [[nodiscard]] TB_DEVICE bool is_e2m1() const { return coding_ >= ScaleCoding::e4m3; }
  [[nodiscard]] TB_DEVICE bool is_one_fma() const {
    return !kIsFloat16 && coding_ == ScaleCoding::bfloat16 && !has_zero_points_;
  }

  /// What each row adds to its nibbles, once they are times kPlaces.
  TB_DEVICE static uint32_t origins_of(uint32_t zeros) {
    if constexpr (kIsFloat16) {
      // The lower row's nibbles now count from 64, which is 960 less.
      return ptx::subtract_pairs<Half>(ptx::narrow_pair<Half>(0.0F, 960.0F),
                                       zeros | Nibbles<Half>::kCounters);
    }
    return ptx::multiply_pairs<Half>(zeros, ptx::narrow_pair<Half>(-0x1p127F, -0x1p127F));
  }

  ScaleCoding coding_;
  int block_;
  bool has_zero_points_;
  int fragment_entries_;
  // This lane's places in a stage.
  int codes_;
  int scales_;
  /// NF4 has none, and keeps its place in the table here.
  int zero_points_;
  RowFactors factors_;
};

}  // namespace tightbit::cuda
