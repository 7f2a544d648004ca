// How a weight reaches the tensor cores, and how it lies in a stage of shared memory on the way.
//
// Most weights go through registers. A decoder there turns one slice of a warp's 16 rows into the
// first operand of the next few matrix instructions. Each has:
//   Decoder(product, place)                        the state of one warp for one tile
//   visit(visitor)                                 calls it with the variant that the weight needs
//   decode(variant, stage, part, next_slice, a)    decodes slice `part` of the stage
//   restore(sums)                                  undoes any factor that decoding left in the sums
#pragma once

#include "backend/matmul.h"

namespace tightbit::cuda {

inline constexpr int kSliceColumns = fragments::kUnitColumns;

enum class Source : uint8_t {
  /// Rows of 8-bit codes that the tensor cores read from shared memory as they are.
  direct,
  /// Rows of 8-bit codes, decoded to 16 bits. Any block scales are applied to partial sums.
  bytes,
  /// Rows of any other format, decoded to 16 bits and scaled there.
  scaled_rows,
  /// Packed 4-bit codes, decoded to 16 bits and scaled there.
  pairs,
  /// Packed MXFP4, decoded to E4M3 with its scales.
  quads,
};

TB_HD constexpr bool is_in_fragments(Source source) { return source >= Source::pairs; }

/// Where a warp's rows lie.
struct WarpPlace {
  int first_channel;  ///< Of the tile.
  int channels;       ///< In the tile.
  int row;            ///< The warp's first, within the tile.
  int first_slice;
};

/// A stage of a packed 4-bit weight, for `panels` of 64 channels and `depth` columns:
///
///   codes [slice][panel][unit] | scales [panel][column][64] | zero points [panel][column][64]
///
/// Each of the three has the room that the finest blocks need.
struct FragmentStage {
  static constexpr int kMaxScaleBytesPerColumn = kTableGroup / 16;
  static constexpr int kMaxZeroPointBytesPerColumn = kTableGroup / 32;

  int panels;
  int depth;

  [[nodiscard]] TB_HD constexpr int codes(int slice) const {
    return slice * panels * fragments::kUnitBytes;
  }
  [[nodiscard]] TB_HD constexpr int scales() const { return codes(depth / kSliceColumns); }
  [[nodiscard]] TB_HD constexpr int zero_points() const {
    return scales() + panels * depth * kMaxScaleBytesPerColumn;
  }
  [[nodiscard]] TB_HD constexpr int bytes() const {
    return zero_points() + panels * depth * kMaxZeroPointBytesPerColumn;
  }

  /// The scales, or the zero points, that one panel has here.
  [[nodiscard]] TB_HD int panel_entries(const Operand& w) const {
    return static_cast<int>(max_of<int64_t>(w.block_scale.block_column(depth), 1)) * kTableGroup;
  }
};

/// The room that a stage of the weight needs, for `depth` columns.
TB_HD constexpr int weight_stage_bytes(Source source, int channels, int depth) {
  if (!is_in_fragments(source)) return channels * depth;
  return FragmentStage{channels / fragments::kUnitRows, depth}.bytes();
}

}  // namespace tightbit::cuda
