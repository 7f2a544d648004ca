// The `mma.sync` kernel's tile sizes, sliced-K, split-K and stages.
#pragma once

#include <array>
#include <vector>

#include "cuda/matmul/common/groups.h"
#include "cuda/matmul/common/scheme.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::mma {

/// Each has a kernel, which takes any tile of up to so many tokens.
inline constexpr std::array kWidths{16, 32, 64, 128};
inline constexpr int kMaxChannels = 256;
/// An SM has several pipelines, so a fourth stage gains nothing.
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 3;
inline constexpr int kMaxWarps = 16;
/// Each has a named barrier.
inline constexpr int kMaxSlices = 15;
/// Before the stages: see Control in params.cuh.
inline constexpr int kControlBytes = 3840;
/// What one `cp.async` copies.
inline constexpr int kPieceBytes = 16;
/// The rows of x that a warp copies at once.
inline constexpr int kWarpRowsAtOnce = 4;
/// The rows of an MMA's first operand, and the rows of its second.
inline constexpr int kStripChannels = 16;
inline constexpr int kFragmentTokens = 8;
/// The most tokens whose accumulators are in shared memory at once.
inline constexpr int kStagedTokens = 64;

/// In these, W8A8 stands for the block-scaled MMA, and K counts bytes.
using BlockScaledFormats = FormatList<Nvfp4, Mxfp4, Mxfp8>;
/// A row's scales for that MMA, in one stage: a word for each step.
inline constexpr int kScaleWordBytes = 16;

/// What a kernel is compiled for.
struct Variant {
  Scheme scheme;
  bool promotes;
  bool is_block_scaled;
  int width;

  /// To save code, the rarest kinds have two widths.
  [[nodiscard]] TB_HD constexpr bool exists() const {
    if (is_block_scaled) return width == 32 || width == 128;
    return scheme == Scheme::wna16 ? width == 16 || width == 64 : width <= (promotes ? 64 : 128);
  }
  /// The strips of 16 channels that one warp has. Two halve the loads of x.
  [[nodiscard]] TB_HD constexpr int strips() const { return width <= 16 ? 1 : 2; }
  [[nodiscard]] TB_HD constexpr int warp_channels() const { return strips() * kStripChannels; }
  /// A warp takes so many fragments at a time, and stops at the tile's last token. With few warps,
  /// one fragment would leave each MMA waiting for the last. The others have no registers for two.
  [[nodiscard]] TB_HD constexpr int run_fragments() const {
    return width > 32 && !promotes ? 2 : 1;
  }
  /// A loop over parts costs the mainloop registers, so only the widest kernel has stream-K.
  [[nodiscard]] TB_HD constexpr bool has_stream_k() const {
    return width == (promotes || scheme == Scheme::wna16 ? 64 : 128);
  }
  /// The columns of one stage.
  [[nodiscard]] TB_HD constexpr int stage_k() const {
    return strips() == 1 || promotes || activation_bytes(scheme) == 1 ? kTileK : kFragmentK;
  }
  /// The boxes of [tokens x 128 bytes] that x takes there.
  [[nodiscard]] TB_HD constexpr int boxes() const {
    return stage_k() * activation_bytes(scheme) / kTileK;
  }
  /// Those in which the usual tiles copy x. Any more take a loop.
  [[nodiscard]] TB_HD constexpr int usual_passes() const { return min_of(width / 16, 4); }
  [[nodiscard]] TB_HD constexpr bool may_quantize() const {
    return scheme == Scheme::w8a8 && strips() == 1;
  }
  /// As many as an SM has registers for.
  [[nodiscard]] TB_HD constexpr int max_warps() const {
    const int accumulators = strips() * width / 2 * (promotes ? 2 : 1);
    if ((scheme == Scheme::wna16 && strips() > 1) || is_block_scaled) return 8;
    return accumulators <= 32 ? kMaxWarps : accumulators <= 64 ? 12 : 8;
  }
};

template <class Traits, int Width>
inline constexpr Variant kVariantOf{Traits::kScheme, Traits::kPromotes,
                                    std::is_same_v<typename Traits::Element, Nvfp4> ||
                                        std::is_same_v<typename Traits::Element, Mxfp4> ||
                                        std::is_same_v<typename Traits::Element, Mxfp8>,
                                    Width};

Variant variant_for(Scheme scheme, const Matmul& product, int tokens);

/// A CTA's warps, and their places in shared memory. A stage is
///
///   weight [warp] | x [slice][box] | block scales [warp], or words of scales [warp] and [slice]
///
/// The weight's part is laid out as if each warp had channels of its own. So a decoder need not
/// know that the slices have the same channels, and other columns.
struct Layout {
  /// The warps of one slice.
  FastDivisor channel_warps;
  int k_slices;
  int stages;
  int stage_bytes;
  int stage_channels;
  int x_offset;
  int box_bytes;
  int scales_offset;
  /// Of the whole CTA.
  int bytes;
  /// What each stage would otherwise work out: the rows of x that a slice copies at once, and the
  /// steps from the one that it multiplies to the one that it copies.
  int pass_rows;
  int steps_ahead;
  /// From the first.
  int last_stage;
  /// The steps of K, and those of them that lie within it.
  int steps;
  int whole_steps;

  [[nodiscard]] TB_HD int warps() const {
    return static_cast<int>(channel_warps.value()) * k_slices;
  }
};

Layout layout_of(const Variant& variant, const Matmul& product, const MatmulConfig& config);

/// The first tiles of the walk get a CTA each. The K tiles of the others are laid end to end and
/// cut into equal shares, one for each further CTA, whose parts a second kernel adds up:
///
///   split_k    |  tile 0   |  tile 1   |        stream_k   |  tile 7   |  tile 8   |
///   CTAs       |  0  |  1  |  2  |  3  |        CTAs       |   7   |   8   |   9   |
struct Schedule {
  TileScheduler walk;
  int whole_tiles = 0;
  int cut_tiles = 0;
  /// From one tile to the next. Under split-K it is padded, so that all tiles are cut alike.
  FastDivisor span{1};
  FastDivisor share{1};
  /// If the walk has one band, its tiles of tokens.
  FastDivisor token_tiles{1};
  bool has_one_band = false;

  /// Short kernels have one band, and no time for the whole walk.
  [[nodiscard]] TB_HD Tile tile(const MatmulConfig& config, uint32_t index) const {
    if (__builtin_expect(!has_one_band, 0)) return walk.tile(config.tokens, config.channels, index);
    const uint32_t column = token_tiles.divide(index);
    return {static_cast<int>(index - column * token_tiles.value()) * config.tokens,
            static_cast<int>(column) * config.channels, config.tokens, config.channels};
  }

  [[nodiscard]] int64_t sharing_ctas() const {
    return ceil_div(int64_t{cut_tiles} * span.value(), share.value());
  }
  [[nodiscard]] int64_t ctas() const { return whole_tiles + sharing_ctas(); }
};

Schedule schedule_of(const Variant& variant, const Matmul& product, const MatmulConfig& config,
                     const Target& target);

/// The shared memory that one CTA may have on that GPU.
int shared_bytes_of(const Target& target);
/// The CTAs that fit on an SM at once.
int resident_ctas(const Variant& variant, const Layout& layout, const Target& target);

struct Ranked {
  MatmulConfig config;
  /// In microseconds.
  float time;
};

Ranked fastest(Scheme scheme, const Matmul& product, const Target& target);
std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target);
/// The shared memory in which the kernel would do the pending quantization of x. Zero if it cannot,
/// or if that would take longer than a launch.
int quantized_bytes(const Matmul& product, const MatmulConfig& config, const Target& target);
/// Whether an INT8 weight is faster by a rounded x than by its floats.
bool outliers_pay(const Matmul& product, const Target& target);
int64_t scratch_bytes(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                      const Target& target);

}  // namespace tightbit::cuda::mma
