// Any weight, in any layout, to float32 in shared memory: 16 channels by 1024 columns at a time, by
// a CTA of 16 warps. Zero points and block scales are applied, and row and global scales are not.
//
// So that its loads are contiguous, a warp takes one channel of a row-major weight, and one
// fragment of a packed one.
#pragma once

#include "cuda/convert/gguf_chunks.cuh"
#include "cuda/matmul/weights/gguf.cuh"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda {

inline constexpr int kExpandingWarps = kWarpRows;
inline constexpr int kExpandingThreads = kExpandingWarps * kWarpSize;
inline constexpr int kExpandedColumns = kExpandingWarps * kFragmentK;

/// [channel][column], in rows that are padded against bank conflicts.
using ExpandedTile = float[kWarpRows][kExpandedColumns + 4];

class TileExpander {
 public:
  /// Channels beyond the last repeat it, or are zeros. Make one for each tile: otherwise the
  /// addresses for every layout would stay in registers from one to the next.
  TB_DEVICE TileExpander(const Matmul& product, int first_channel, ExpandedTile& out)
      : w_(product.w),
        n_(static_cast<int>(product.n)),
        k_(ptx::fresh(static_cast<int>(product.k))),
        first_channel_(ptx::fresh(first_channel)),
        warp_(ptx::fresh(threadIdx.x / kWarpSize)),
        lane_(ptx::fresh(lane_index())),
        out_(out) {}

  /// A barrier for the CTA, before and after. Beyond the last column, its fragment has zeros.
  TB_DEVICE void expand(int first_column) const {
    __syncthreads();
    if (!w_.order.is_row_major()) {
      const int column = first_column + warp_ * kFragmentK;
      if (column < k_) expand_fragment(column);
    } else if (w_.is_gguf()) {
      visit_gguf(w_.format, [&]<class F>(F) {
        prefetch_next(first_column, F::kValues, F::kBytes);
        if (is_aligned(row(), kBlockAlignment<F>))
          return expand_blocks<F, true, kLaneChunks>(first_column);
        expand_blocks<F, false, 1>(first_column);
      });
    } else {
      expand_row(first_column);
    }
    __syncthreads();
  }

 private:
  static constexpr int kLaneChunks = kExpandedColumns / kWarpSize / kChunk;
  /// A zero point and a scale.
  using Affine = float2;

  [[nodiscard]] TB_DEVICE int channel_of(int row) const {
    return min(first_channel_ + row, n_ - 1);
  }
  /// How many of `count` columns from `column` on the weight has.
  [[nodiscard]] TB_DEVICE int length_at(int column, int count) const {
    return clamped(k_ - column, 0, count);
  }
  [[nodiscard]] TB_DEVICE Affine affine_at(int row, int column) const {
    const Position at{0, channel_of(row), min(column, k_ - 1)};
    return {static_cast<float>(w_.zero_point.at(at, 0)), w_.block_scale.at(at, 1.0F)};
  }

  /// The same for several columns. All the loads start before any entry is converted.
  template <int Count, class ColumnOf>
  TB_DEVICE void affines_at(int row, const ColumnOf& column_of, Affine (&affines)[Count]) const {
    uint32_t blocks[Count];
    const auto width =
        static_cast<uint32_t>(min_of<int64_t>(w_.block_scale.block_columns, 1U << 31));
    const auto find_blocks = [&](const auto& divide) {
#pragma unroll
      for (int i = 0; i < Count; ++i) blocks[i] = divide(min(column_of(i), k_ - 1));
    };
    (width & (width - 1)) == 0
        ? find_blocks([&](uint32_t column) { return column >> (__ffs(width) - 1); })
        : find_blocks([&](uint32_t column) { return column / width; });
    const auto load = [&](const auto& table, uint32_t (&bits)[Count]) {
      if (!table.present()) return;
      const void* first = table.address({0, table.block_row(channel_of(row)), 0});
      const auto load_as = [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          // Only bytes are ever swizzled.
          bits[i] = static_cast<const T*>(first)[sizeof(T) == 1 ? table.column_offset(blocks[i])
                                                                : blocks[i] * table.strides.column];
        }
      };
      const int bytes = table.entries.bytes();
      bytes == 4 ? load_as(uint32_t{}) : bytes == 2 ? load_as(uint16_t{}) : load_as(uint8_t{});
    };
    uint32_t scales[Count] = {};
    uint32_t zero_points[Count] = {};
    load(w_.block_scale, scales);
    load(w_.zero_point, zero_points);

    const int origin =
        w_.zero_point.present() && w_.zero_point.entries.in_bytes ? kNibbleOrigin : 0;
    const auto convert = [&](const auto& widen) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        affines[i] = {static_cast<float>(static_cast<int>(zero_points[i]) - origin),
                      widen(scales[i])};
    };
    using enum ScaleCoding;
    const ScaleCoding coding = w_.block_scale.entries.coding;
    if (!w_.block_scale.present()) return convert([](uint32_t) { return 1.0F; });
    if (coding == float32) return convert([](uint32_t bits) { return float_of(bits); });
    if (coding == e8m0) return convert([](uint32_t bits) { return E8m0::decode(bits); });
    if (coding == e4m3) return convert([](uint32_t bits) { return widen_scales<e4m3>(bits, 0).x; });
    convert([&](uint32_t bits) {
      return (coding == float16 ? widen_scales<float16>(bits, 0) : widen_scales<bfloat16>(bits, 0))
          .x;
    });
  }

  TB_DEVICE static void put(float* to, const float (&values)[kChunk]) {
    reinterpret_cast<float4*>(to)[0] = {values[0], values[1], values[2], values[3]};
    reinterpret_cast<float4*>(to)[1] = {values[4], values[5], values[6], values[7]};
  }

  // Row-major weights.

  [[nodiscard]] TB_DEVICE const uint8_t* row() const {
    return w_.data + channel_of(warp_) * w_.stride;
  }
  /// The next tile of a row that has so many `bytes` for so many `values`.
  TB_DEVICE void prefetch_next(int first_column, uint32_t values, uint32_t bytes) const {
    const int column = first_column + kExpandedColumns + lane_ * (kExpandedColumns / kWarpSize);
    if (column < k_) ptx::prefetch_to_l2(row() + uint64_t{column / values} * bytes);
  }
  /// Of a lane's `index`th chunk, within the tile.
  [[nodiscard]] TB_DEVICE int chunk_column(int index) const {
    return (index * kWarpSize + lane_) * kChunk;
  }

  /// The codes of a lane's chunks. Those of 4 bits take one word.
  template <int Bits>
  TB_DEVICE void load_codes(int first_column, Chunk<uint8_t> (&codes)[kLaneChunks]) const {
    prefetch_next(first_column, kChunk, Bits);
    const uint8_t* first = row() + int64_t{first_column / kChunk + lane_} * Bits;
    const bool is_whole = first_column + kExpandedColumns <= k_ && is_aligned(first, Bits);
    const auto for_each = [&](const auto& load) {
#pragma unroll
      for (int i = 0; i < kLaneChunks; ++i) codes[i] = load(first + i * kWarpSize * Bits, i);
    };
    if (is_whole) {
      return for_each([](const uint8_t* from, int /*index*/) -> Chunk<uint8_t> {
        if constexpr (Bits == 4) return {{*reinterpret_cast<const uint32_t*>(from)}};
        return *reinterpret_cast<const Chunk<uint8_t>*>(from);
      });
    }
    for_each([&](const uint8_t* from, int index) -> Chunk<uint8_t> {
      const int bytes = length_at(first_column + chunk_column(index), kChunk) * Bits / kChunk;
      if (Bits == 4 && bytes == 4 && is_aligned(from, 4))
        return {{*reinterpret_cast<const uint32_t*>(from)}};
      return Chunk<uint8_t>::load(from, 1, bytes);
    });
  }

  template <class F>
  TB_DEVICE static void decode_codes(const Chunk<uint8_t>& codes, float (&values)[kChunk]) {
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      if constexpr (F::kCodeBits == 8) {
        const float2 pair = ptx::widen_pair<Float16>(
            decode_pair<F, Float16>(codes.words[i / 2] >> (i % 2 * 16), kInt8Origin));
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      } else if constexpr (std::is_same_v<F, Nf4>) {
        values[i] = F::decode(codes.words[0] >> (4 * i));
        values[i + 4] = F::decode(codes.words[0] >> (4 * i + 16));
      } else {
        const float2 pair =
            ptx::widen_pair<Float16>(decode_nibbles<F, Float16>(codes.words[0] >> (4 * i)));
        values[i] = pair.x;
        values[i + 4] = pair.y;
      }
    }
  }

  TB_DEVICE void expand_row(int first_column) const {
    const int64_t width = w_.block_scale.block_columns;
    const bool is_by_chunks = width % kChunk == 0 || width == ScaleTable::kUndivided;
    Chunk<uint8_t> codes[kLaneChunks];
    Affine affines[kLaneChunks];
    code_bits(w_.format) == 8 ? load_codes<8>(first_column, codes)
                              : load_codes<4>(first_column, codes);
#pragma unroll
    for (Affine& affine : affines) affine = {0.0F, 1.0F};
    if (is_by_chunks)
      affines_at(warp_, [&](int i) { return first_column + chunk_column(i); }, affines);
    visit_format(w_.format, [&]<class F>(F) {
#pragma unroll
      for (int i = 0; i < kLaneChunks; ++i) {
        float values[kChunk];
        decode_codes<F>(codes[i], values);
#pragma unroll
        for (float& value : values) value = (value - affines[i].x) * affines[i].y;
        put(&out_[warp_][chunk_column(i)], values);
      }
    });
    const int length = length_at(first_column, kExpandedColumns);
    if (is_by_chunks && length == kExpandedColumns) return;
    __syncwarp();
#pragma unroll 4
    for (int i = (is_by_chunks ? length : 0) + lane_; i < round_up(length, kFragmentK);
         i += kWarpSize) {
      const Affine affine = affine_at(warp_, first_column + i);
      float& value = out_[warp_][i];
      value = i < length ? (value - affine.x) * affine.y : 0.0F;
    }
  }

  /// `AtOnce` chunks are in flight together.
  template <class F, bool Aligned, int AtOnce>
  TB_DEVICE void expand_blocks(int first_column) const {
#pragma unroll 1
    for (int first = 0; first < kLaneChunks; first += AtOnce) {
      const auto exists = [&](int i) { return first_column + chunk_column(first + i) < k_; };
      GgufChunk<F, Aligned> chunks[AtOnce];
#pragma unroll
      for (int i = 0; i < AtOnce; ++i)
        chunks[i] = {row(), 1, exists(i) ? first_column + chunk_column(first + i) : 0U};
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) {
        float values[kChunk] = {};
        if (exists(i)) chunks[i].decode(values);
        put(&out_[warp_][chunk_column(first + i)], values);
      }
    }
  }

  // Packed weights. Their codes go to shared memory as a lane has them, and each lane then scales
  // half a row.

  static constexpr int kHalfRow = kFragmentK / 2;

  [[nodiscard]] TB_DEVICE const uint8_t* panel() const {
    return w_.data + first_channel_ / fragments::kTileRows * w_.stride;
  }
  /// Among the 128 that share a packed tile.
  [[nodiscard]] TB_DEVICE int tile_thread() const {
    return first_channel_ % fragments::kTileRows / kWarpRows * kWarpSize + lane_;
  }
  [[nodiscard]] TB_DEVICE float* half_row() const {
    return &out_[lane_ / 2][warp_ * kFragmentK + lane_ % 2 * kHalfRow];
  }

  TB_DEVICE void put_pair(int row, int column, float2 pair) const {
    *reinterpret_cast<float2*>(&out_[row][warp_ * kFragmentK + column]) = pair;
  }
  TB_DEVICE void put_pair(int row, int column, uint32_t float16_pair) const {
    put_pair(row, column, ptx::widen_pair<Float16>(float16_pair));
  }

  /// Replaces each value of the half row, in groups of `Width`, by `function(group, value)`.
  template <int Width, class Function>
  TB_DEVICE void transform(const Function& function) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHalfRow / 4; ++i) {
      float4& four = reinterpret_cast<float4*>(half_row())[i];
      const auto at = [&](float value) { return function(4 * i / Width, value); };
      four = {at(four.x), at(four.y), at(four.z), at(four.w)};
    }
  }

  TB_DEVICE void expand_fragment(int column) const {
    const int own = column + lane_ % 2 * kHalfRow;
    if (w_.is_gguf()) {
      visit_gguf(w_.format, [&]<class F>(F) { expand_gguf_tile<F>(column / kFragmentK, own); });
    } else {
      constexpr int kFinest = 16;
      const uint4 words = reinterpret_cast<const uint4*>(
          panel() + int64_t{column / kFragmentK} * fragments::kTileBytes)[tile_thread()];
      Affine affines[2];
      affines_at(lane_ / 2, [&](int i) { return own + i * kFinest; }, affines);
      if (w_.order.fragments == Fragments::w4a16_uint4)
        put_codes<Int4, Fragments::w4a16_uint4>(words);
      if (w_.order.fragments == Fragments::w4a16_nf4) put_codes<Nf4, Fragments::w4a16_nf4>(words);
      if (w_.order.fragments == Fragments::w4a16_e2m1)
        put_codes<Nvfp4, Fragments::w4a16_e2m1>(words);
      if (w_.order.fragments == Fragments::w4a8_e2m1) put_codes<Nvfp4, Fragments::w4a8_e2m1>(words);
      transform<kFinest>([&](int i, float code) { return (code - affines[i].x) * affines[i].y; });
    }
    for (int i = length_at(own, kHalfRow); i < kHalfRow; ++i) half_row()[i] = 0.0F;
  }

  template <class F, Fragments Kind>
  TB_DEVICE void put_codes(const uint4& loaded) const {
    const uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int slot = i % 4 * 2;
      const uint32_t codes = fragments::gather(Kind, slot, words[i / 4]) |
                             fragments::gather(Kind, slot + 1, words[i / 4]) << 16;
      const fragments::Cell cell = fragments::cell_of(Kind, {lane_ * 4 + i / 4, slot});
      if constexpr (std::is_same_v<F, Nf4>) {
        put_pair(cell.row, cell.column, float2{F::decode(codes), F::decode(codes >> 16)});
      } else {
        put_pair(cell.row, cell.column, decode_nibbles<F, Float16>(codes));
      }
    }
  }

  template <class F>
  TB_DEVICE void expand_gguf_tile(int64_t fragment, int own) const {
    using PackedTile = gguf::PackedTile<F>;
    constexpr int kTileBytes = PackedTile::kSizes.tile_bytes;
    const TileCodes<F> codes(panel() + fragment * kTileBytes, tile_thread());
    const gguf::TileRow<F> fields{channel_of(lane_ / 2) % gguf::kTileRows, k_};
    gguf::Line lines[kHalfRow / F::kGroup];
#pragma unroll
    for (int i = 0; i < kHalfRow / F::kGroup; ++i)
      lines[i] = gguf::line_at<F>(panel(), own / F::kGroup + i, fields);
#pragma unroll
    for (int i = 0; i < gguf::kTileRegisters; ++i) {
      put_pair(PackedTile::row_of(lane_, i), PackedTile::column_of(lane_, i),
               codes.template levels<Float16>(i));
    }
    constexpr float kCentre = gguf::kHasOffset<F> ? TileCodes<F>::kCentre : 0;
    // The product is exact, so fusing changes nothing.
    transform<F::kGroup>(
        [&](int i, float level) { return fmaf(lines[i].step, level + kCentre, lines[i].offset); });
  }

  const Operand& w_;
  int n_;
  int k_;
  int first_channel_;
  int warp_;
  int lane_;
  ExpandedTile& out_;
};

}  // namespace tightbit::cuda
