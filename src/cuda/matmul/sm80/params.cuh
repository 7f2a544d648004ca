// What the warps of the `mma.sync` kernel share: its parameters, and its shared memory.
#pragma once

#include "cuda/convert/codec.cuh"
#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/common/factor_table.h"
#include "cuda/matmul/sm80/planes.h"

namespace tightbit::cuda::mma {

/// Of an entry in a table of factors or normalizers.
inline constexpr std::size_t kFactorBytes = sizeof(float);

/// A row-major operand.
struct Rows {
  const uint8_t* data = nullptr;
  int64_t stride = 0;
  /// Of each row. Zeros stand in for the rest of a stage.
  int bytes = 0;
};

/// The high limbs of an INT8 x, and the columns of the weight that they meet: see outliers.h.
struct HighLimbs {
  Rows x;
  Rows w;
  /// On the device: how many K tiles they take. If that is all of K, the weight is the usual one.
  const int* k_tiles = nullptr;
};

/// For the block-scaled MMA: [K tile][row][step].
struct ScaleWordTables {
  const uint32_t* x = nullptr;
  const uint32_t* w = nullptr;
};

struct Params {
  Matmul product;
  MatmulConfig config;
  Schedule schedule;
  Layout layout;
  Planes planes;
  HighLimbs high;
  ScaleWordTables scale_words;
  /// Of the tiles that are cut: see `part_of`.
  void* parts;
  /// In bytes, from a row of x that a lane copies to its next.
  int64_t pass_stride;
  /// For a pending quantization of x, whose codes follow all else in shared memory.
  Encoder encoder;
  int quantized_bytes;
  /// Whether the weight's pipeline fills before the wait for the primary grid.
  bool loads_early;
  /// Whether one store takes four 16-bit outputs.
  bool stores_quads;
  FactorTable w_factors;
  FactorTable x_factors;

  [[nodiscard]] TB_HD bool is_grouped() const { return product.groups.count > 0; }
};

/// At the start of shared memory.
struct Control {
  EpilogueOperands<kWidths.back(), kMaxChannels> operands;
  /// For a group, a copy with its own weight and rows.
  Matmul product;
};
static_assert(sizeof(Control) <= kControlBytes && kControlBytes % kRowBytes == 0);

/// Calls `body` with the product that has this CTA's weight.
template <class Body>
TB_DEVICE void with_own_product(const Params& p, const uint8_t* memory, const Body& body) {
  if (p.is_grouped()) return body(reinterpret_cast<const Control*>(memory)->product);
  body(p.product);
}

/// One tile, or a part of one, and a warp's place in it.
struct Work {
  Tile tile;
  KTileRange k_tiles;
  /// Those of the tile that exist.
  int tokens;
  /// From the product's weight to its group's, in bytes.
  int64_t weight_offset;
  /// Its place among the parts, or negative if it is all of K.
  int part;
};

struct WarpRole {
  int warp;
  int slice;
  /// Among the warps of its slice.
  int rank;

  TB_DEVICE explicit WarpRole(const Layout& layout)
      : warp(__shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0)),
        slice(static_cast<int>(layout.channel_warps.divide(warp))),
        rank(warp - slice * static_cast<int>(layout.channel_warps.value())) {
    __builtin_assume(warp >= 0 && rank >= 0);
  }
};

}  // namespace tightbit::cuda::mma
