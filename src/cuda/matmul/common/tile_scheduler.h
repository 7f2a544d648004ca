// Which outputs, and which part of K, each CTA computes. The decode, prefill and `mma` kernels all
// ask here.
//
// The output is cut into tiles of tokens by channels. The scheduler walks them as a grid whose rows
// are tiles of one operand and whose columns are tiles of the other. It goes down a band of rows,
// then across, and then on to the next band, so that the tiles in flight share operands in L2:
//
//            columns
//          0   2   4   6      With a multicast cluster, each number is that many rows, one for
//   rows   1   3   5   7      each CTA, which share the column's operand.
//          -------------
//          8  10  12  14      With split-K, each number is that many neighbouring CTAs, which
//          9  11  13  15      take a share of K each.
#pragma once

#include <limits>

#include "backend/backend.h"

namespace tightbit::cuda {

/// The columns of K that a mainloop takes in one iteration. Block scales, and the promotion of
/// `wgmma`'s short FP8 accumulators to fp32, apply between K tiles.
inline constexpr int kTileK = 128;

/// The outputs that one CTA computes. It may reach past the edges of the product.
struct Tile {
  int first_token;
  int first_channel;
  int tokens;
  int channels;
};

/// Consecutive K tiles.
struct KTileRange {
  int first;
  int count;

  [[nodiscard]] TB_HD int end() const { return first + count; }
};

/// All that a CTA of a kernel that is not persistent does.
struct WorkTile {
  Tile tile;
  /// The tile's place in the walk, and this CTA's among those that share its K.
  uint32_t index;
  int split;
  /// The counts of a tile's CTAs differ by one at most.
  KTileRange k_tiles;
};

/// A kernel's choices in the walk. The defaults go through the tokens first, in one band.
struct Raster {
  bool tokens_are_rows = true;
  /// In tokens or channels.
  int band_rows = std::numeric_limits<int>::max();
  /// TMA is slow to fill in rows that do not exist. With this, the last tile of tokens moves back
  /// to end at the last token, and writes the same bits as its neighbour where they overlap.
  bool shifts_last_tile = false;
};

/// Its device functions take the configuration's tile size again, so that a constant one folds.
class TileScheduler {
 public:
  TileScheduler(const Matmul& product, const MatmulConfig& config, const Raster& raster = {})
      : tokens_are_rows_(raster.tokens_are_rows),
        cluster_(max_of(config.cluster, 1)),
        split_k_(max_of(config.split_k, 1)),
        k_tiles_(static_cast<uint32_t>(ceil_div(product.k, kTileK))),
        last_first_token_(static_cast<int>(
            max_of<int64_t>(product.m - (raster.shifts_last_tile ? config.tokens : 0), 0))) {
    const uint32_t row_size = cluster_ * (tokens_are_rows_ ? config.tokens : config.channels);
    rows_ = ceil_div(tokens_are_rows_ ? product.m : product.n, row_size);
    columns_ = tokens_are_rows_ ? ceil_div(product.n, config.channels)
                                : ceil_div(product.m, config.tokens);
    band_ = raster.band_rows / row_size;
  }

  /// The length of the walk.
  [[nodiscard]] TB_HD int64_t tiles() const { return int64_t{rows_} * columns_; }
  /// The grid of a kernel that is not persistent.
  [[nodiscard]] int64_t ctas() const { return tiles() * cluster_ * split_k_; }
  /// The clusters of a persistent kernel, which has one CTA on each SM at most.
  [[nodiscard]] int64_t persistent_clusters(const Target& target) const {
    return clamped<int64_t>(target.processors / cluster_, 1, tiles());
  }
  /// If so, each column's operand is needed only once, by CTAs that run at the same time.
  [[nodiscard]] TB_HD bool has_one_band() const { return rows_ <= band_; }

  /// `rank` is a CTA's in its multicast cluster. The last row's may lie wholly outside the product.
  [[nodiscard]] TB_HD Tile tile(int tokens, int channels, uint32_t index, int rank = 0) const {
    const uint32_t first_row = has_one_band() ? 0 : index / (band_ * columns_) * band_;
    const uint32_t height = min_of(band_, rows_ - first_row);
    index -= first_row * columns_;
    const uint32_t column = height == 1 ? index : index / height;
    const uint32_t row = (first_row + index - column * height) * cluster_ + rank;
    return {min_of<int>((tokens_are_rows_ ? row : column) * tokens, last_first_token_),
            static_cast<int>((tokens_are_rows_ ? column : row) * channels), tokens, channels};
  }

  /// For a kernel that is not persistent, and has no multicast. `cta` is its index in the grid.
  [[nodiscard]] TB_HD WorkTile work(int tokens, int channels, uint32_t cta) const {
    const uint32_t index = cta / split_k_;
    const uint32_t split = cta - index * split_k_;
    const auto first = static_cast<int>(k_tiles_ * split / split_k_);
    const auto end = static_cast<int>(k_tiles_ * (split + 1) / split_k_);
    return {tile(tokens, channels, index), index, static_cast<int>(split), {first, end - first}};
  }

#ifdef __CUDACC__
  /// For a persistent kernel: calls `body(tile)` for each tile of this CTA, over all of K.
  template <int Tokens, int Channels, class Body>
  __device__ __forceinline__ void for_each_tile(int rank, const Body& body) const {
    const uint32_t clusters = gridDim.x / cluster_;
    for (uint32_t index = blockIdx.x / cluster_; index < rows_ * columns_; index += clusters)
      body(tile(Tokens, Channels, index, rank));
  }
#endif

 private:
  bool tokens_are_rows_;
  uint32_t cluster_;
  uint32_t split_k_;
  uint32_t k_tiles_;
  int last_first_token_;
  uint32_t rows_;
  uint32_t columns_;
  /// The rows of a full band.
  uint32_t band_;
};

}  // namespace tightbit::cuda
