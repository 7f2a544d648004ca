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
//
// A persistent kernel's clusters take the tiles round-robin, in waves. With stream-K the last wave
// is full too: the K tiles of the first few tiles are laid end to end, and cut into equal shares.
//
//   tiles      |    0     |    1     |    2     |    3     | 4, 5, 6 and so on are not cut
//   clusters   |      0       |      1      |      2       |
//
// Its split-K is serial: one CTA takes a tile's splits in turn.
//
// A grouped product has a grid for the most tiles of tokens that its groups can make. Each CTA is
// told the numbers of its tiles, and finds their place on the device: see group_tiles.cuh.
#pragma once

#include <limits>

#include "backend/backend.h"
#include "cuda/matmul/common/fast_divisor.h"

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

/// A tile, and the part of its K that falls to one CTA.
struct WorkTile {
  Tile tile;
  /// The tile's place in the walk, and under split-K this CTA's among those that share its K.
  uint32_t index;
  int split;
  KTileRange k_tiles;
};

/// The consecutive clusters among which stream-K divides a tile.
struct TileParts {
  int first_cluster;
  int count;
};

/// A kernel's choices in the walk. The defaults go through the tokens first, in one band.
struct Raster {
  bool tokens_are_rows = true;
  /// In tokens or channels.
  int band_rows = std::numeric_limits<int>::max();
  /// TMA is slow to fill in rows that do not exist. With this, the last tile of tokens moves back
  /// to end at the last token, and overlaps its neighbour.
  bool shifts_last_tile = false;
};

/// How many tiles a grouped product has along each axis.
struct TileCounts {
  int64_t of_tokens;
  int64_t of_channels;
};

/// Calls `body(tokens)` with each tile size from `least` to `most`, in steps of 16, that is the
/// smallest to need so few tiles. The largest comes first.
template <class Body>
void for_each_token_tile(int64_t m, int least, int most, const Body& body) {
  constexpr int kStep = 16;
  for (int tokens = most; tokens >= least; tokens -= kStep) {
    if (tokens == least || ceil_div(m, tokens - kStep) > ceil_div(m, tokens)) body(tokens);
  }
}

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
    const uint32_t band = min_of(raster.band_rows / row_size, rows_);
    band_ = FastDivisor(band);
    last_band_ = FastDivisor(rows_ % band_.value());
    band_tiles_ = FastDivisor(int64_t{band} * columns_);
  }

  /// For a grouped product. It goes through the channels first, so the tiles of tokens that turn
  /// out not to exist come last. `work(1, 1, cta)` gives the numbers of a CTA's tiles.
  static TileScheduler grouped(const Matmul& product, const TileCounts& counts, int split_k) {
    return {{.m = counts.of_tokens, .n = counts.of_channels, .k = product.k},
            {.tokens = 1, .channels = 1, .split_k = split_k},
            {.tokens_are_rows = false}};
  }

  /// For a persistent kernel, which has one CTA on each SM at most.
  TileScheduler(const Matmul& product, const MatmulConfig& config, const Raster& raster,
                const Target& target)
      : TileScheduler(product, config, raster) {
    const int64_t resident = max_of<int64_t>(target.processors / cluster_, 1);
    clusters_ = min_of(resident, tiles());
    if (config.stream_k == 0 || tiles() % resident == 0) return;
    // With a full wave too, no share is shorter than a tile, and no tile has more than two parts.
    streamed_tiles_ = min_of(tiles(), resident + tiles() % resident);
    const int64_t length = int64_t{streamed_tiles_} * k_tiles_;
    share_ = ceil_div(length, resident);
    if (tiles() < resident) clusters_ = ceil_div(length, share_);
  }

  /// The length of the walk.
  [[nodiscard]] TB_HD int64_t tiles() const { return int64_t{rows_} * columns_; }
  /// The grid.
  [[nodiscard]] int64_t ctas() const {
    return (clusters_ > 0 ? clusters_ : tiles() * split_k_.value()) * cluster_;
  }
  [[nodiscard]] int64_t streamed_tiles() const { return streamed_tiles_; }
  /// The most K tiles that one cluster has of those.
  [[nodiscard]] int64_t stream_share() const { return share_; }
  /// A shifted last tile starts here.
  [[nodiscard]] TB_HD int last_first_token() const { return last_first_token_; }
  /// If so, each column's operand is needed only once, by CTAs that run at the same time.
  [[nodiscard]] TB_HD bool has_one_band() const { return rows_ <= band_.value(); }

  /// `rank` is a CTA's in its multicast cluster. The last row's may lie wholly outside the product.
  [[nodiscard]] TB_HD Tile tile(int tokens, int channels, uint32_t index, int rank = 0) const {
    const uint32_t first_row = band_tiles_.divide(index) * band_.value();
    const bool is_full = first_row + band_.value() <= rows_;
    const uint32_t height = is_full ? band_.value() : last_band_.value();
    index -= first_row * columns_;
    const uint32_t column = is_full ? band_.divide(index) : last_band_.divide(index);
    const uint32_t row = (first_row + index - column * height) * cluster_ + rank;
    return {min_of<int>((tokens_are_rows_ ? row : column) * tokens, last_first_token_),
            static_cast<int>((tokens_are_rows_ ? column : row) * channels), tokens, channels};
  }

  /// For a kernel that is not persistent, and has no multicast. `cta` is its index in the grid.
  [[nodiscard]] TB_HD WorkTile work(int tokens, int channels, uint32_t cta) const {
    const uint32_t index = split_k_.divide(cta);
    const uint32_t split = cta - index * split_k_.value();
    return {tile(tokens, channels, index), index, static_cast<int>(split), k_tiles_of(split)};
  }

  [[nodiscard]] TB_HD int splits() const { return static_cast<int>(split_k_.value()); }
  [[nodiscard]] TB_HD KTileRange k_tiles_of(uint32_t split) const {
    const auto first = static_cast<int>(split_k_.divide(k_tiles_ * split));
    const auto end = static_cast<int>(split_k_.divide(k_tiles_ * (split + 1)));
    return {first, end - first};
  }

  /// For a persistent kernel: calls `body(work)` for each of a cluster's tiles.
  template <class Body>
  TB_HD void for_each_work(int tokens, int channels, uint32_t cluster, int rank,
                           const Body& body) const {
    uint32_t streamed = cluster * share_;
    for (uint32_t whole = streamed_tiles_ + cluster;;) {
      const uint32_t end = min_of((cluster + 1) * share_, streamed_tiles_ * k_tiles_);
      uint32_t index = whole;
      KTileRange k_tiles{0, static_cast<int>(k_tiles_)};
      if (streamed < end) {
        index = streamed / k_tiles_;
        k_tiles.first = static_cast<int>(streamed - index * k_tiles_);
        k_tiles.count = static_cast<int>(min_of(k_tiles_ - k_tiles.first, end - streamed));
        streamed += k_tiles.count;
      } else {
        if (index >= rows_ * columns_) return;
        whole += clusters_;
      }
      body(WorkTile{tile(tokens, channels, index, rank), index, 0, k_tiles});
    }
  }

  /// The same, with less to keep in registers, for a kernel that never has stream-K.
  template <class Body>
  TB_HD void for_each_whole_work(int tokens, int channels, uint32_t cluster, int rank,
                                 const Body& body) const {
    for (uint32_t index = cluster; index < rows_ * columns_; index += clusters_)
      body(
          WorkTile{tile(tokens, channels, index, rank), index, 0, {0, static_cast<int>(k_tiles_)}});
  }

  [[nodiscard]] TB_HD bool is_whole(const WorkTile& work) const {
    return work.k_tiles.count == static_cast<int>(k_tiles_);
  }

  /// For work that is not whole.
  [[nodiscard]] TB_HD TileParts parts(const WorkTile& work) const {
    const uint32_t first = work.index * k_tiles_ / share_;
    const uint32_t last = ((work.index + 1) * k_tiles_ - 1) / share_;
    return {static_cast<int>(first), static_cast<int>(last - first + 1)};
  }

 private:
  bool tokens_are_rows_;
  uint32_t cluster_;
  FastDivisor split_k_;
  uint32_t k_tiles_;
  int last_first_token_;
  uint32_t rows_;
  uint32_t columns_;
  /// The rows of a full band and of a shorter last one, and the tiles of a full one.
  FastDivisor band_;
  FastDivisor last_band_;
  FastDivisor band_tiles_;
  /// Of a persistent grid.
  uint32_t clusters_ = 0;
  uint32_t streamed_tiles_ = 0;
  uint32_t share_ = 0;
};

}  // namespace tightbit::cuda
