// Scales and codes for blocks that fit in the registers of one CTA. A team of threads
// loads a block, agrees on its range, and encodes it.
#include "cuda/convert/codec.cuh"
#include "cuda/convert/steps.h"
#include "cuda/convert/teams.h"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda {
namespace {

constexpr int kTeamChunks = 4;

struct TeamParams {
  Quantize job;
  Encoder encoder;
  int row_chunks;
};

/// A team member's chunks of a block of any shape, in a view of any strides.
template <class Float>
class AnyChunks {
 public:
  static constexpr int kRegisters = 64;

  TB_DEVICE AnyChunks(const TeamParams& p, int64_t index)
      : p_(p), block_(p.job.block_position(index)), region_(p.job.region(block_)) {}

  [[nodiscard]] TB_DEVICE const Position& block() const { return block_; }

  [[nodiscard]] TB_DEVICE FloatChunk<Float> load(int i) const {
    const Piece at = piece(i);
    const View& x = p_.job.x;
    return FloatChunk<Float>::load(element<typename FloatChunk<Float>::Element>(x, at.first),
                                   x.strides.column, at.length);
  }

  TB_DEVICE void store(int i, const CodeChunk& chunk) const {
    const Piece at = piece(i);
    const MutableView& codes = p_.job.codes;
    const int bits = p_.encoder.bits;
    chunk.store(element<uint8_t>(codes, {at.first.batch, at.first.row, at.first.column * bits / 8}),
                codes.strides.column, at.length * bits / 8);
  }

 private:
  struct Piece {
    Position first;
    int length;
  };

  [[nodiscard]] TB_DEVICE Piece piece(int i) const {
    const unsigned chunk = i * blockDim.x + threadIdx.x;
    const int row = p_.job.block.rows == 1 ? 0 : chunk / p_.row_chunks;
    const int column = (chunk - row * p_.row_chunks) * kChunk;
    const bool inside = region_.shape.batch > 0 && row < region_.shape.rows;
    return {{region_.first.batch, region_.first.row + row, region_.first.column + column},
            inside ? min(static_cast<int>(region_.shape.columns) - column, kChunk) : 0};
  }

  const TeamParams& p_;
  Position block_;
  Region region_;
};

/// The same for a block within one row, in whole chunks. Indexing then costs so little that memory
/// sets the pace. The codes are aligned, and `Aligned` says whether the floats are.
template <class Float, bool Aligned>
class RowChunks {
 public:
  static constexpr int kRegisters = std::is_same_v<Float, Float32> || !Aligned ? 64 : 48;

  static bool fit(const Quantize& job) {
    return job.x.shape.batch == 1 && job.x.shape.count() > 0 && job.block.rows == 1 &&
           job.blocks.count() <= std::numeric_limits<int32_t>::max() &&
           job.block.columns % kChunk == 0 && job.x.shape.columns % kChunk == 0 &&
           has_aligned_rows(job.codes, code_bits(job.format)) &&
           has_aligned_rows(job.x, Aligned ? sizeof(uint4) : 1);
  }

  TB_DEVICE RowChunks(const TeamParams& p, uint32_t index)
      : row_(index / static_cast<uint32_t>(p.job.blocks.columns)),
        column_(index - row_ * static_cast<uint32_t>(p.job.blocks.columns)),
        bits_(p.encoder.bits) {
    const Quantize& job = p.job;
    const Position first{0, row_, column_ * job.block.columns};
    const int64_t chunk = first.column / kChunk + threadIdx.x;
    x_ = element<Element>(job.x, {0, row_, 0}) + chunk * kChunk;
    codes_ = element<uint8_t>(job.codes, {0, row_, 0}) + chunk * bits_;
    chunks_ =
        static_cast<int>(min_of(job.block.columns, job.x.shape.columns - first.column)) / kChunk;
    ptx::settle(x_);
  }

  [[nodiscard]] TB_DEVICE Position block() const { return {0, row_, column_}; }
  [[nodiscard]] TB_DEVICE FloatChunk<Float> load(int i) const {
    const Element* first = x_ + i * blockDim.x * kChunk;
    if constexpr (Aligned) {
      return has(i) ? *reinterpret_cast<const FloatChunk<Float>*>(first) : FloatChunk<Float>{};
    } else {
      // The block's first chunk stands in for those that it lacks, so no branch parts the loads.
      return FloatChunk<Float>::load_unaligned(has(i) ? first : x_ - threadIdx.x * kChunk);
    }
  }
  TB_DEVICE void store(int i, const CodeChunk& chunk) const {
    if (!has(i)) return;
    if (bits_ == 8) {
      reinterpret_cast<CodeChunk*>(codes_)[i * blockDim.x] = chunk;
    } else {
      reinterpret_cast<uint32_t*>(codes_)[i * blockDim.x] = chunk.words[0];
    }
  }

 private:
  using Element = typename FloatChunk<Float>::Element;

  [[nodiscard]] TB_DEVICE bool has(int i) const { return i * blockDim.x + threadIdx.x < chunks_; }

  uint32_t row_;
  uint32_t column_;
  int bits_;
  int chunks_;
  const Element* x_;
  uint8_t* codes_;
};

/// The same for a block of several rows, in whole, aligned chunks of 8-bit codes. The team covers a
/// whole number of the block's rows at once, so each member stays in one column.
template <class Float>
class TileChunks {
 public:
  static constexpr int kRegisters = std::is_same_v<Float, BFloat16> ? 40 : 64;

  static bool fit(const Quantize& job, int team) {
    const int64_t columns = job.block.columns;
    return job.x.shape.batch == 1 && job.x.shape.count() > 0 && code_bits(job.format) == 8 &&
           job.blocks.count() <= std::numeric_limits<int32_t>::max() && columns % kChunk == 0 &&
           team % (columns / kChunk) == 0 && has_whole_chunks(job.x, job.codes, job.format);
  }

  TB_DEVICE TileChunks(const TeamParams& p, uint32_t index)
      : job_(p.job),
        row_(index / static_cast<uint32_t>(p.job.blocks.columns)),
        column_(index - row_ * static_cast<uint32_t>(p.job.blocks.columns)),
        step_(static_cast<int>(blockDim.x / p.row_chunks)) {
    const auto [first, shape] = job_.region(block());
    const int row = static_cast<int>(threadIdx.x / p.row_chunks);
    const int column = (static_cast<int>(threadIdx.x) - row * p.row_chunks) * kChunk;
    const Position at{0, first.row + row, first.column + column};
    x_ = element<Element>(job_.x, at);
    codes_ = element<uint8_t>(job_.codes, at);
    rows_ = column < shape.columns ? static_cast<int>(shape.rows) - row : 0;
  }

  [[nodiscard]] TB_DEVICE Position block() const { return {0, row_, column_}; }
  [[nodiscard]] TB_DEVICE FloatChunk<Float> load(int i) const {
    const Element* first = x_ + i * step_ * job_.x.strides.row;
    return has(i) ? *reinterpret_cast<const FloatChunk<Float>*>(first) : FloatChunk<Float>{};
  }
  TB_DEVICE void store(int i, const CodeChunk& chunk) const {
    if (has(i)) *reinterpret_cast<CodeChunk*>(codes_ + i * step_ * job_.codes.strides.row) = chunk;
  }

 private:
  using Element = typename FloatChunk<Float>::Element;

  [[nodiscard]] TB_DEVICE bool has(int i) const { return i * step_ < rows_; }

  const Quantize& job_;
  uint32_t row_;
  uint32_t column_;
  int step_;
  /// From this member's first to the block's end.
  int rows_;
  const Element* x_;
  uint8_t* codes_;
};

template <class Float, class Chunks>
__global__ void __maxnreg__(Chunks::kRegisters)
    quantize_in_teams(const __grid_constant__ TeamParams p) {
  const Quantize& job = p.job;
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool has_block = index < job.blocks.count();
  const Chunks mine(p, has_block ? index : 0);
  ptx::launch_dependents_and_wait();
  FloatChunk<Float> chunks[kTeamChunks];
#pragma unroll
  for (int i = 0; i < kTeamChunks; ++i) chunks[i] = mine.load(i);

  Extremes<Float> extremes;
#pragma unroll
  for (const FloatChunk<Float>& chunk : chunks) extremes.include(chunk);
  extremes.merge_team();
  if (!has_block) return;

  const Range range = extremes.range();
  const Scaling scaling = scaling_for(job, range);
  if (threadIdx.x == 0) job.store(mine.block(), scaling);
  p.encoder.encode<Float>(FreeFormats{}, chunks, scaling, range.largest(),
                          [&](int i, const CodeChunk& codes) { mine.store(i, codes); });
}

int64_t team_size(const Shape& block) {
  return ceil_div(block.batch * block.rows * ceil_div(block.columns, kChunk), kTeamChunks);
}

}  // namespace

bool fits_a_team(const Quantize& job) {
  const Shape& block = job.block;
  // Two teams must not share a byte of 4-bit codes.
  return block.count() == 0 || (block.batch == 1 && team_size(block) <= kMaxTeam &&
                                block.columns * code_bits(job.format) % 8 == 0);
}

void quantize_once(const Quantize& job, const Queue& queue) {
  const int64_t needed = team_size(job.block);
  const int team = needed > kWarpSize ? static_cast<int>(round_up(needed, kWarpSize))
                                      : power_of_two_for(needed, kWarpSize);
  const Grid grid = grid_of_teams(job.blocks.count(), team);
  const int row_chunks = needed == 0 ? 1 : static_cast<int>(ceil_div(job.block.columns, kChunk));
  const TeamParams params{job, Encoder(job.format, queue.target), row_chunks};
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    if (RowChunks<Float, true>::fit(job)) {
      launch<quantize_in_teams<Float, RowChunks<Float, true>>>(grid, params, queue);
    } else if (RowChunks<Float, false>::fit(job)) {
      launch<quantize_in_teams<Float, RowChunks<Float, false>>>(grid, params, queue);
    } else if (TileChunks<Float>::fit(job, team)) {
      launch<quantize_in_teams<Float, TileChunks<Float>>>(grid, params, queue);
    } else {
      launch<quantize_in_teams<Float, AnyChunks<Float>>>(grid, params, queue);
    }
  });
}

}  // namespace tightbit::cuda
