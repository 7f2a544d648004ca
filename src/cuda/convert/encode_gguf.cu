// Quantization to GGUF's formats. Each thread has one group in its registers, and runs the
// encoder of formats/gguf/ on it. The groups of a block are neighbouring lanes of a warp.
//
// Fields are put together in a tile in shared memory, where the blocks lie end to end, and leave
// from there in wide stores.
#include "cuda/convert/floats.cuh"
#include "cuda/convert/steps.h"
#include "formats/gguf/encode.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 128;

/// The same bits as OneLane, in single instructions.
struct Lane : gguf::OneLane {
  TB_DEVICE static int32_t narrow_fp16(float value) {
    return static_cast<int32_t>(ptx::narrow_pair<Float16>(value, 0.0F));
  }
  TB_DEVICE static float widen_fp16(int32_t bits) { return ptx::widen_pair<Float16>(bits).x; }
  TB_DEVICE static float bounded(float value, float lowest, float highest) {
    return fminf(fmaxf(value, lowest), highest);
  }
};

struct Params {
  View x;
  MutableView codes;
  int64_t blocks;
  /// Blocks are numbered along the rows, or down the columns if that is how `x` lies in memory.
  bool goes_down;
  int64_t line_blocks;
  /// Whether the blocks lie end to end in that order, from a multiple of 16 bytes.
  bool is_output_dense;

  /// Its column counts blocks.
  [[nodiscard]] TB_DEVICE Position position(int64_t block) const {
    const int64_t line = block / line_blocks;
    const int64_t in_line = block - line * line_blocks;
    Position at = row_position(x.shape, goes_down ? in_line : line);
    at.column = goes_down ? line : in_line;
    return at;
  }
};

template <class Float, int Count>
TB_DEVICE void load_aligned(const Params& p, const Position& first, float (&values)[Count]) {
  using Floats = FloatChunk<Float>;
  const auto* from = reinterpret_cast<const Floats*>(element<typename Floats::Element>(p.x, first));
  Floats chunks[Count / kChunk];
#pragma unroll
  for (int i = 0; i < Count / kChunk; ++i) chunks[i] = from[i];
#pragma unroll
  for (int i = 0; i < Count / kChunk; ++i) {
    float wide[kChunk];
    widen<Float>(chunks[i], wide);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[i * kChunk + j] = wide[j];
  }
}

/// Where a warp deals out the elements that it has read together.
template <int Count>
struct Exchange {
  const void* starts[kThreads];
  /// The padding puts neighbouring threads' wide reads in different banks.
  alignas(uint4) uint32_t elements[kThreads][Count + 4];
};

/// Puts each element in the low bits of a word. Neighbouring lanes read neighbouring elements.
template <class T, int Count>
TB_DEVICE void load_elements(const Params& p, const Position& first, Exchange<Count>& exchange) {
  const T* start = element<T>(p.x, first);
  const int64_t stride = p.x.strides.column;
  if (p.goes_down) {
#pragma unroll 8
    for (int i = 0; i < Count; ++i) exchange.elements[threadIdx.x][i] = start[i * stride];
    return;
  }
  constexpr int kGroupsAtOnce = kWarpSize / Count;
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned owner = threadIdx.x - lane + lane / Count;
  const unsigned index = lane % Count;
  const auto* starts = &exchange.starts[owner];
  auto* groups = &exchange.elements[owner];
  exchange.starts[threadIdx.x] = start;
  __syncwarp();
  T loaded[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i)
    loaded[i] = __ldca(static_cast<const T*>(starts[i * kGroupsAtOnce]) + index * stride);
#pragma unroll
  for (int i = 0; i < Count; ++i) groups[i * kGroupsAtOnce][index] = loaded[i];
  __syncwarp();
}

/// At any strides and alignment.
template <int Count>
TB_DEVICE void load_exchanged(const Params& p, const Position& first, float (&values)[Count]) {
  __shared__ Exchange<Count> exchange;
  if (p.x.dtype == DType::float32) {
    load_elements<uint32_t>(p, first, exchange);
  } else {
    load_elements<uint16_t>(p, first, exchange);
  }
  visit_float(p.x.dtype, [&]<class Float>(Float) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const uint32_t bits = exchange.elements[threadIdx.x][i];
      if constexpr (std::is_same_v<Float, Float32>) {
        values[i] = float_of(bits);
      } else {
        values[i] = ptx::widen_pair<Float>(bits).x;
      }
    }
  });
}

/// The block is this thread's alone, and every field's place is a constant.
template <class F, bool Searches>
TB_DEVICE void encode_alone(gguf::Group<F, Lane>& x, uint32_t* tile) {
  static_assert(F::kBytes % 2 == 0);
  constexpr int kHalves = F::kBytes / 2;
  gguf::Encoded<F, Lane> encoded;
  gguf::encode_small_block<F, Lane, Searches>(x, encoded);
  uint32_t halves[kHalves] = {};
  gguf::for_each_piece(0, encoded, [&](const gguf::Bits& place, int32_t bits) {
    halves[place.byte / 2] |= bits << (place.byte % 2 * 8 + place.shift);
  });
#pragma unroll
  for (int i = 0; i < kHalves; ++i)
    reinterpret_cast<uint16_t*>(tile)[threadIdx.x * kHalves + i] = static_cast<uint16_t>(halves[i]);
}

/// Threads share bytes here, so they add their bits to a tile of zeros.
template <class F, int Words>
TB_DEVICE void encode_together(gguf::Group<F, Lane>& x, uint32_t (&tile)[Words]) {
  static_assert(kWarpSize % F::kGroups == 0);
  for (int i = threadIdx.x; i < Words; i += kThreads) tile[i] = 0;
  __syncthreads();

  gguf::Needs<Lane> needs;
  const gguf::Fit<Lane> fit = gguf::fit_group<F, Lane>(x, needs);
#pragma unroll
  for (int distance = 1; distance < F::kGroups; distance *= 2) {
    const auto other = [&](float mine) { return __shfl_xor_sync(kAllLanes, mine, distance); };
    needs.include({{other(needs.steps.lowest), other(needs.steps.highest)},
                   {other(needs.offsets.lowest), other(needs.offsets.highest)},
                   other(needs.probed)});
  }
  gguf::Encoded<F, Lane> encoded;
  gguf::encode_group<F, Lane>(x, fit, gguf::BlockFloats<F, Lane>(needs), encoded);

  const uint32_t block_start = threadIdx.x / F::kGroups * F::kBytes;
  gguf::for_each_piece(
      threadIdx.x % F::kGroups, encoded, [&](const gguf::Bits& place, int32_t bits) {
        const uint32_t byte = block_start + static_cast<uint32_t>(place.byte);
        atomicOr(&tile[byte / 4], static_cast<uint32_t>(bits) << (byte % 4 * 8 + place.shift));
      });
}

/// `Aligned` says that the rows of `x` are contiguous, and start at multiples of 16 bytes. Its
/// dtype is a run-time choice, since a kernel for each would treble the code.
template <class F, bool Searches, bool Aligned>
__global__ void __launch_bounds__(kThreads) encode_tiles(const __grid_constant__ Params p) {
  constexpr int kBlocks = kThreads / F::kGroups;
  constexpr int kTileBytes = kBlocks * F::kBytes;
  static_assert(kTileBytes % sizeof(uint4) == 0);
  __shared__ alignas(uint4) uint32_t tile[kTileBytes / 4];
  __shared__ uint8_t* destinations[kBlocks];

  // Threads beyond the last block encode it again, and what they make stays in the tile.
  const int64_t first_block = int64_t{blockIdx.x} * kBlocks;
  const auto blocks = static_cast<int>(min_of<int64_t>(p.blocks - first_block, kBlocks));
  const int block = threadIdx.x / F::kGroups;
  const int group = threadIdx.x % F::kGroups;
  const Position at = p.position(first_block + min_of(block, blocks - 1));
  const bool is_wide = p.is_output_dense && blocks == kBlocks;
  if (!is_wide && group == 0) {
    destinations[block] = element<uint8_t>(p.codes, {at.batch, at.row, at.column * F::kBytes});
  }
  ptx::wait_and_launch_dependents();

  gguf::Group<F, Lane> x;
  const Position first{at.batch, at.row, at.column * F::kValues + group * F::kGroup};
  if constexpr (Aligned) {
    visit_float(p.x.dtype, [&]<class Float>(Float) { load_aligned<Float>(p, first, x); });
  } else {
    load_exchanged(p, first, x);
  }
  if constexpr (gguf::kHasSubScales<F>) {
    encode_together<F>(x, tile);
  } else {
    encode_alone<F, Searches>(x, tile);
  }
  __syncthreads();

  if (is_wide) {
    constexpr int kPieces = kTileBytes / sizeof(uint4);
    uint4* out = static_cast<uint4*>(p.codes.data) + int64_t{blockIdx.x} * kPieces;
    for (int i = threadIdx.x; i < kPieces; i += kThreads)
      out[i] = reinterpret_cast<const uint4*>(tile)[i];
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < blocks * F::kBytes; i += kThreads) {
      destinations[i / F::kBytes][i % F::kBytes * p.codes.strides.column] =
          reinterpret_cast<const uint8_t*>(tile)[i];
    }
  }
}

}  // namespace

void encode_gguf(const Quantize& job, const Queue& queue) {
  const Shape& blocks = job.blocks;
  if (blocks.count() == 0) return;
  const bool goes_down = blocks.rows > 1 && job.x.strides.row == 1 && job.x.strides.column != 1;
  const Params params{.x = job.x,
                      .codes = job.codes,
                      .blocks = blocks.count(),
                      .goes_down = goes_down,
                      .line_blocks = goes_down ? blocks.batch * blocks.rows : blocks.columns,
                      .is_output_dense = !goes_down && is_dense(job.codes) &&
                                         is_aligned(job.codes.data, sizeof(uint4))};
  visit_gguf(job.format, [&]<class F>(F) {
    const Grid grid{ceil_div(params.blocks, kThreads / F::kGroups), kThreads};
    gguf::visit_rule<F>(job.policy.rule, [&]<bool Searches>(std::bool_constant<Searches>) {
      // Next to a search, the way of reading makes no difference.
      if constexpr (!Searches) {
        if (has_aligned_rows(job.x, sizeof(uint4))) {
          return launch<encode_tiles<F, false, true>>(grid, params, queue);
        }
      }
      launch<encode_tiles<F, Searches, false>>(grid, params, queue);
    });
  });
}

}  // namespace tightbit::cuda
