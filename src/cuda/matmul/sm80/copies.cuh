// Filling a stage with `cp.async`, in the layout that TMA would give it.
#pragma once

#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/common/scheme.h"

namespace tightbit::cuda::mma {

inline constexpr int kPieceBytes = 16;

/// Starts copying [Rows x RowBytes] from `first_byte` on, swizzled, with zeros outside the operand.
template <int Rows, int Threads, int RowBytes = kRowBytes>
TB_DEVICE void copy_tile(SharedAddress to, const Operand& operand, int first_row, int64_t rows,
                         int first_byte, int row_bytes) {
  constexpr int kRowPieces = RowBytes / kPieceBytes;
  const int piece = threadIdx.x % kRowPieces;
  const int byte = first_byte + piece * kPieceBytes;
  const int valid_bytes = clamped(row_bytes - byte, 0, kPieceBytes);
#pragma unroll
  for (int first = 0; first < Rows; first += Threads / kRowPieces) {
    const int row = first + threadIdx.x / kRowPieces;
    const bool inside = first_row + row < rows && valid_bytes > 0;
    ptx::cp_async(to + swizzled<RowBytes>(row, piece),
                  operand.data + (inside ? (first_row + row) * operand.stride + byte : 0),
                  inside ? valid_bytes : 0);
  }
}

/// Starts copying the weight's part of one K tile, as weights/stage.h lays it out.
template <Scheme S, int Channels, int Threads>
TB_DEVICE void copy_weights(SharedAddress to, const Matmul& product, int first_channel,
                            int k_tile) {
  const Operand& w = product.w;
  const int first = k_tile * kTileK;
  if constexpr (S == Scheme::gguf) {
    const GgufStage stage{gguf_tile_sizes(w.format), Channels / gguf::kTileRows, kTileK};
    const int64_t headers = stage.sizes.headers_start(product.k);
    // That many bytes of a panel, which are zeros from `end` on.
    const auto copy_run = [&](int offset, int channel, int64_t from, int bytes, int64_t end) {
      for (int byte = threadIdx.x * kPieceBytes; byte < bytes; byte += Threads * kPieceBytes) {
        const bool inside = channel < product.n && from + byte < end;
        ptx::cp_async(to + offset + byte,
                      w.data + (inside ? channel / gguf::kTileRows * w.stride + from + byte : 0),
                      inside ? kPieceBytes : 0);
      }
    };
#pragma unroll
    for (int i = 0; i < Channels / gguf::kTileRows; ++i) {
      const int channel = first_channel + i * gguf::kTileRows;
      const int header_bytes = stage.sizes.header_bytes;
      copy_run(stage.tiles(i), channel, int64_t{k_tile} * stage.tiles(1), stage.tiles(1), headers);
      copy_run(stage.header(i), channel,
               headers + int64_t{first / gguf::kHeaderColumns} * header_bytes, header_bytes,
               w.stride);
    }
  } else if constexpr (S != Scheme::w4a16) {
    if (S == Scheme::wna16 && !w.is<Mxfp8>()) {
      copy_tile<Channels, Threads, kRowBytes / 2>(to, w, first_channel, product.n, first / 2,
                                                  product.k / 2);
    } else {
      copy_tile<Channels, Threads>(to, w, first_channel, product.n, first, product.k);
    }
  } else {
    constexpr FragmentStage kStage{Channels / fragments::kTileRows, kTileK};
    // `bytes` from each of the tile's panels, which lie `stride` apart, and land `pitch` apart.
    const auto copy_panels = [&](int offset, int pitch, const void* data, int64_t stride,
                                 int64_t from, int bytes) {
#pragma unroll
      for (int i = 0; i < kStage.panels; ++i) {
        const int channel = first_channel + i * fragments::kTileRows;
        const bool inside = channel < product.n && from < stride;
        const int byte = threadIdx.x * kPieceBytes;
        if (byte >= bytes) continue;
        ptx::cp_async(to + offset + i * pitch + byte,
                      static_cast<const uint8_t*>(data) +
                          (inside ? channel / fragments::kTileRows * stride + from + byte : 0),
                      inside ? kPieceBytes : 0);
      }
    };
    static_assert(Threads * kPieceBytes >= fragments::kTileBytes);
#pragma unroll
    for (int fragment = 0; fragment < kTileK / kFragmentK; ++fragment) {
      copy_panels(fragment * fragments::kTileBytes, kStage.codes(1), w.data, w.stride,
                  (first / kFragmentK + fragment) * int64_t{fragments::kTileBytes},
                  fragments::kTileBytes);
    }
    const int size = w.block_scale.entries.bytes();
    const int entries = kStage.panel_entries(w);
    const int64_t entry = w.block_scale.block_column(first) * kTableGroup;
    copy_panels(kStage.scales(), entries * size, w.block_scale.data,
                w.block_scale.strides.row * size, entry * size, entries * size);
    if (w.zero_point.present())
      copy_panels(kStage.zero_points(), entries, w.zero_point.data, w.zero_point.strides.row, entry,
                  entries);
  }
}

}  // namespace tightbit::cuda::mma
