// How a weight reaches the tensor cores, and how it lies in a stage of shared memory on the way.
//
// Most weights go through registers. A decoder there turns one slice of a warp's 16 rows into the
// first operand of the next few matrix instructions. Each has:
//   Decoder(product, place)                        the state of one warp for one tile
//   visit(visitor)                                 calls it with the variant that the weight needs
//   decode(variant, stage, part, next_slice, a)    decodes slice `part` of the stage
//   restore(sums)                                  undoes any factor that decoding left in the sums
// QuadDecoder parts `decode` into a `load` and the arithmetic, so that its loads can start early.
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
  /// Packed GGUF blocks, decoded to 16 bits and scaled there.
  planes,
  /// Packed 4-bit codes, decoded to 16 bits and scaled there.
  pairs,
  /// Packed MXFP4 or NVFP4, decoded to E4M3 with its scales.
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
///   codes [panel][slice][unit] | scales [panel][column][64] | zero points [panel][column][64]
///
/// Each of the three has the room that the finest blocks need.
struct FragmentStage {
  static constexpr int kMaxScaleBytesPerColumn = kTableGroup / 16;
  static constexpr int kMaxZeroPointBytesPerColumn = kTableGroup / 32;

  int panels;
  int depth;

  [[nodiscard]] TB_HD constexpr int codes(int panel) const {
    return panel * (depth / kSliceColumns) * fragments::kUnitBytes;
  }
  [[nodiscard]] TB_HD constexpr int scales() const { return codes(panels); }
  [[nodiscard]] TB_HD constexpr int zero_points() const {
    return scales() + panels * depth * kMaxScaleBytesPerColumn;
  }
  [[nodiscard]] TB_HD constexpr int bytes() const {
    return zero_points() + panels * depth * kMaxZeroPointBytesPerColumn;
  }

  /// The codes of a lane of the warp whose rows start at `row`, in the first slice.
  [[nodiscard]] TB_HD constexpr int lane_codes(int row, int lane) const {
    constexpr int kRowBytes = fragments::kUnitBytes / fragments::kUnitRows;
    return codes(row / fragments::kUnitRows) + row % fragments::kUnitRows * kRowBytes + lane * 16;
  }

  /// The scales, or the zero points, that one panel has here.
  [[nodiscard]] TB_HD int panel_entries(const Operand& w) const {
    return static_cast<int>(max_of<int64_t>(w.block_scale.block_column(depth), 1)) * kTableGroup;
  }
};

/// A stage of packed GGUF blocks, for `panels` of 64 channels and `depth` columns:
///
///   units [panel][slice] | the header of the block that they lie in [panel]
struct PlaneStage {
  gguf::UnitSizes sizes;
  int panels;
  int depth;

  [[nodiscard]] TB_HD constexpr int units(int panel) const {
    return panel * (depth / kSliceColumns) * sizes.unit_bytes;
  }
  [[nodiscard]] TB_HD constexpr int header(int panel) const {
    return units(panels) + panel * sizes.header_bytes;
  }
  [[nodiscard]] TB_HD constexpr int bytes() const { return header(panels); }
};
static_assert(gguf::kUnitColumns == kSliceColumns && gguf::kUnitRows == fragments::kUnitRows);

TB_HD gguf::UnitSizes unit_sizes(int format) {
  return visit_gguf(format, []<class F>(F) {
    constexpr gguf::UnitSizes kSizes = gguf::Unit<F>::kSizes;
    return kSizes;
  });
}

template <class... Fs>
constexpr int largest_plane_stage(FormatList<Fs...> /*list*/, int panels, int depth) {
  int bytes = 0;
  ((bytes = max_of(bytes, PlaneStage{gguf::Unit<Fs>::kSizes, panels, depth}.bytes())), ...);
  return bytes;
}

/// The room that a stage of any weight from that source needs, for `depth` columns.
constexpr int weight_stage_bytes(Source source, int channels, int depth) {
  if (source == Source::planes)
    return largest_plane_stage(GgufFormats{}, channels / gguf::kUnitRows, depth);
  if (!is_in_fragments(source)) return channels * depth;
  return FragmentStage{channels / fragments::kUnitRows, depth}.bytes();
}

/// The same for one weight.
inline int weight_stage_bytes(Source source, const Operand& w, int channels, int depth) {
  if (source != Source::planes) return weight_stage_bytes(source, channels, depth);
  return PlaneStage{unit_sizes(w.format), channels / gguf::kUnitRows, depth}.bytes();
}

}  // namespace tightbit::cuda
