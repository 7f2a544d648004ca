// How a weight reaches the tensor cores, and how it lies in a stage of shared memory on the way.
//
// In every scheme but W8A8 it goes through registers. A decoder there turns a fragment, a warp's 16
// rows by 64 columns, into the A operand of the next few MMAs. All mainloops share these:
//
//   Decoder(product, place)                 the state of one warp for one tile
//   visit(visitor)                          calls it with the variant that the weight needs
//   load(variant, stage, part)              starts the loads of fragment `part` of the stage
//   decode(variant, raw, next_fragment, a)  decodes what `load` returned
//   restore(acc)                            undoes any factor that decoding left in `acc`
#pragma once

#include "backend/matmul.h"

namespace tightbit::cuda {

inline constexpr int kFragmentK = fragments::kTileColumns;
/// Swizzled tiles start at multiples of this in shared memory.
inline constexpr int kTileAlignment = 1024;

/// Named by the bits of the weight and of the activations. Each kernel's name ends in its scheme's.
enum class Scheme : uint8_t {
  /// Row-major 8-bit codes, which the tensor cores read from shared memory as they are.
  w8a8,
  /// Row-major FP8 or INT8, decoded to 16 bits. Block scales apply in the promotion.
  w8a16,
  /// Row-major 4- or 8-bit codes with fine block scales, decoded to 16 bits and scaled there.
  wna16,
  /// Packed GGUF blocks, decoded to 16 bits and scaled there.
  gguf,
  /// Packed 4-bit codes, decoded to 16 bits and scaled there.
  w4a16,
  /// Packed MXFP4 or NVFP4, decoded to E4M3 with its scales.
  w4a8,
  /// Row-major NVFP4 on both sides, with swizzled scales. x is widened first, and its columns put
  /// in the order in which a lane loads the weight's.
  w4a4,
  /// Row-major 16-bit floats: a panel of any other weight, which a call has expanded.
  w16a16,
};

/// What two of the decoders know. W8A16's has ByteFormats. A format on no list runs on the generic
/// kernel.
using WNA16Formats = FormatList<Nvfp4, Mxfp4, Int4, Mxfp8>;
using W4A16Formats = FormatList<Nvfp4, Mxfp4, Int4, Nf4>;

TB_HD constexpr bool is_in_fragments(Scheme scheme) {
  return scheme == Scheme::w4a16 || scheme == Scheme::w4a8;
}

/// Where a warp's rows lie.
struct WarpPlace {
  int first_channel;  ///< Of the tile.
  int channels;       ///< In the tile.
  int row;            ///< The warp's first, within the tile.
  int first_fragment;
};

/// A stage of a packed 4-bit weight, for `panels` of 64 channels and `stage_k` columns:
///
///   codes [panel][fragment][byte] | scales [panel][column][64] | zero points [panel][column][64]
///
/// Each of the three has the room that the finest blocks need.
struct FragmentStage {
  static constexpr int kMaxScaleBytesPerColumn = kTableGroup / 16;
  static constexpr int kMaxZeroPointBytesPerColumn = kTableGroup / 32;

  int panels;
  int stage_k;

  [[nodiscard]] TB_HD constexpr int codes(int panel) const {
    return panel * (stage_k / kFragmentK) * fragments::kTileBytes;
  }
  [[nodiscard]] TB_HD constexpr int scales() const { return codes(panels); }
  [[nodiscard]] TB_HD constexpr int zero_points() const {
    return scales() + panels * stage_k * kMaxScaleBytesPerColumn;
  }
  [[nodiscard]] TB_HD constexpr int bytes() const {
    return zero_points() + panels * stage_k * kMaxZeroPointBytesPerColumn;
  }

  /// The codes of a lane of the warp whose rows start at `row`, in the first fragment.
  [[nodiscard]] TB_HD constexpr int lane_codes(int row, int lane) const {
    constexpr int kRowBytes = fragments::kTileBytes / fragments::kTileRows;
    return codes(row / fragments::kTileRows) + row % fragments::kTileRows * kRowBytes + lane * 16;
  }

  /// The scales, or the zero points, that one panel has here.
  [[nodiscard]] TB_HD int panel_entries(const Operand& w) const {
    return max_of(whole_blocks(w, stage_k), 1) * kTableGroup;
  }

  /// In up to 128 columns, with no branch: the blocks that are so fine are powers of two from 16.
  TB_HD static int whole_blocks(const Operand& w, int columns) {
    const int64_t block = w.block_scale.block_columns;
    int count = 0;
    for (int blocks = 1; blocks <= columns / 16; blocks *= 2)
      count = block == columns / blocks ? blocks : count;
    return count;
  }
};

/// A stage of packed GGUF blocks, for `panels` of 64 channels and `stage_k` columns:
///
///   packed tiles [panel][fragment] | the header of the block that they lie in [panel]
struct GgufStage {
  gguf::TileSizes sizes;
  int panels;
  int stage_k;

  [[nodiscard]] TB_HD constexpr int tiles(int panel) const {
    return panel * (stage_k / kFragmentK) * sizes.tile_bytes;
  }
  [[nodiscard]] TB_HD constexpr int header(int panel) const {
    return tiles(panels) + panel * sizes.header_bytes;
  }
  [[nodiscard]] TB_HD constexpr int bytes() const { return header(panels); }
};
static_assert(gguf::kTileColumns == kFragmentK && gguf::kTileRows == fragments::kTileRows);

TB_HD gguf::TileSizes gguf_tile_sizes(int format) {
  return visit_gguf(format, []<class F>(F) {
    constexpr gguf::TileSizes kSizes = gguf::PackedTile<F>::kSizes;
    return kSizes;
  });
}

template <class... Fs>
constexpr int largest_gguf_stage(FormatList<Fs...> /*list*/, int panels, int stage_k) {
  int bytes = 0;
  ((bytes = max_of(bytes, GgufStage{gguf::PackedTile<Fs>::kSizes, panels, stage_k}.bytes())), ...);
  return bytes;
}

/// A stage of NVFP4 with swizzled scales, which come by groups of 128 rows:
///
///   codes [channel][byte] | scales [group][fragment][byte]
struct SwizzledStage {
  static constexpr int kFragmentScaleBytes = kSwizzleRows * kSwizzleColumns;

  int channels;
  int stage_k;

  [[nodiscard]] TB_HD constexpr int groups() const { return ceil_div(channels, kSwizzleRows); }
  [[nodiscard]] TB_HD constexpr int group_bytes() const {
    return stage_k / kFragmentK * kFragmentScaleBytes;
  }
  [[nodiscard]] TB_HD constexpr int scales() const { return channels * stage_k / 2; }
  [[nodiscard]] TB_HD constexpr int bytes() const { return scales() + groups() * group_bytes(); }
};

/// The room that a stage of any weight from that scheme needs, for `stage_k` columns.
constexpr int weight_stage_bytes(Scheme scheme, int channels, int stage_k) {
  if (scheme == Scheme::gguf)
    return largest_gguf_stage(GgufFormats{}, channels / gguf::kTileRows, stage_k);
  if (scheme == Scheme::w4a4) return SwizzledStage{channels, stage_k}.bytes();
  if (scheme == Scheme::w16a16) return 2 * channels * stage_k;
  if (!is_in_fragments(scheme)) return channels * stage_k;
  return FragmentStage{channels / fragments::kTileRows, stage_k}.bytes();
}

/// The same for one weight.
inline int weight_stage_bytes(Scheme scheme, const Operand& w, int channels, int stage_k) {
  if (scheme != Scheme::gguf) return weight_stage_bytes(scheme, channels, stage_k);
  return GgufStage{gguf_tile_sizes(w.format), channels / gguf::kTileRows, stage_k}.bytes();
}

}  // namespace tightbit::cuda
