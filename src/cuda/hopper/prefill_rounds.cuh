// How the block scales of the 8-bit prefill kernel lie in shared memory, and how they get there.
//
// They come in rounds of eight depth blocks, of which two are held. A round of x's scales keeps the
// order of their table, so that the copy engine can bring it:
//
//   by tokens  [token][depth block], in the copy engine's 32-byte swizzle: the halves of a token
//              change places in every other four tokens
//   by blocks  [depth block][token]
//
// The weight's are [depth block][part of the tile].
#pragma once

#include "cuda/hopper/operand_feed.cuh"
#include "cuda/hopper/prefill_config.h"
#include "cuda/tensor_map.h"

namespace tightbit::cuda::prefill {

inline constexpr int kRoundBlocks = 8;
inline constexpr int kHeldRounds = 2;
inline constexpr int kScaleBytes = sizeof(float);

/// The swizzle repeats after this many bytes.
inline constexpr int kSwizzlePeriod = 256;

template <int Parts>
struct ScaleRounds {
  float of_x[kHeldRounds][kRows * kRoundBlocks];
  float of_weight[kHeldRounds][kRoundBlocks * Parts];
  ptx::Barrier full[kHeldRounds];
  /// Each lane speaks for its own reads: `compute-sanitizer` follows nothing less direct.
  ptx::Barrier empty[kHeldRounds];

  /// For an x without block scales. They are written once.
  TB_DEVICE void fill_with_ones(int thread, int threads) {
    for (auto& round : of_x) {
      for (int i = thread; i < kRows * kRoundBlocks; i += threads) round[i] = 1.0F;
    }
  }
};

/// Where the scales of x come from.
struct ScaleRoute {
  static constexpr int kTokenBytes = kRoundBlocks * kScaleBytes;

  /// Set if the route `has_map`. Otherwise a warp copies them one by one, which is slower.
  CUtensorMap map{};
  bool has_map = false;
  bool by_tokens = false;
  /// A scale is at `token_byte(token) ^ (block * block_bytes)` in its round.
  uint32_t block_bytes = 0;
  /// From there to the scale of the eighth token after it.
  uint32_t eight_tokens = 0;
  /// The depth blocks that share a scale.
  SmallDivisor x_blocks;
  SmallDivisor weight_blocks;

  ScaleRoute() = default;
  explicit ScaleRoute(const Matmul& product)
      : x_blocks(product.x.block_scale.block_columns / kDepthBlock),
        weight_blocks(product.w.block_scale.block_columns / kDepthBlock) {
    const ScaleTable& table = product.x.block_scale;
    const int64_t depth = ceil_div(product.k, kDepthBlock);
    if (table.block_rows == 1 && table.strides.column == 1) {
      try_map(table, {product.m, depth, table.strides.row}, {kRows, kTokenBytes});
      // Without a map, that order is copied with no check for the last token.
      by_tokens = has_map || product.m >= kRows;
    } else if (table.block_rows == 1 && table.strides.row == 1 && is_whole(product.m)) {
      // The last tile starts a whole tile before the last token, and its box must be aligned too.
      try_map(table, {depth, product.m, table.strides.column},
              {kRoundBlocks, kRows * kScaleBytes, /*swizzled=*/false});
    }
    block_bytes = by_tokens ? kScaleBytes : kRows * kScaleBytes;
    eight_tokens = token_byte(8);
  }

  [[nodiscard]] TB_HD uint32_t token_byte(int token) const {
    return by_tokens ? token * kTokenBytes + token / 4 % 2 * (kTokenBytes / 2)
                     : token * kScaleBytes;
  }

 private:
  /// A table as it lies in memory, counted in scales.
  struct Lines {
    int64_t count;
    int64_t length;
    int64_t stride;
  };

  /// Whether that many scales keep the copy engine's alignment.
  static bool is_whole(int64_t scales) { return scales * kScaleBytes % kTensorMapAlignment == 0; }

  void try_map(const ScaleTable& table, const Lines& lines, const Box& box) {
    has_map = table.block_columns == kDepthBlock && lines.stride >= lines.length &&
              is_whole(lines.stride) && is_aligned(table.data, kTensorMapAlignment);
    if (!has_map) return;
    map = tensor_map(
        {table.data, lines.count, lines.length * kScaleBytes, lines.stride * kScaleBytes}, box);
  }
};

}  // namespace tightbit::cuda::prefill
