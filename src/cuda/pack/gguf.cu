// GGUF blocks into and out of the order of formats/gguf/tile_order.h.
#include "cuda/kernels.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

using namespace gguf;

struct Params {
  Reorder job;
  int64_t columns;
  int64_t panel_stride;
};

/// One row of the standard layout, which reads as zeros outside the matrix.
template <class F>
class PaddedRow {
 public:
  /// `first_column` starts a packed tile. All indices count from the block that it lies in.
  TB_DEVICE PaddedRow(const Params& p, int64_t row, int64_t first_column)
      : bytes_{element<uint8_t>(p.job.standard, {0, row, first_column / F::kValues * F::kBytes}),
               p.job.standard.strides.column},
        length_(row < p.job.standard.shape.rows
                    ? static_cast<int>(min_of<int64_t>(p.columns - first_column, kTileColumns))
                    : 0) {}

  /// The field that belongs to that column of the packed tile.
  [[nodiscard]] TB_DEVICE uint32_t read(int column, const Field& field) const {
    return column < length_ ? gguf::read(bytes_, field) : 0;
  }

 private:
  StridedBytes<const uint8_t> bytes_;
  int length_;
};

/// One thread's part of a plane.
template <int Words>
struct alignas(min_of<int>(4 * Words, sizeof(uint4))) Share {
  uint32_t words[Words];
};

template <class F>
TB_DEVICE void pack_codes(const Params& p, const Position& first, uint8_t* tile) {
  using Layout = PackedTile<F>;
  const int thread = threadIdx.x;
  const int lead = static_cast<uint64_t>(first.column) % F::kValues;
  const PaddedRow<F> rows[2] = {{p, first.row + Layout::row_of(thread, 0), first.column},
                                {p, first.row + Layout::row_of(thread, 1), first.column}};
  Share<Layout::kMainBits> main{};
  Share<max_of(Layout::kExtraBits, 1)> extra{};
#pragma unroll
  for (int index = 0; index < kTileRegisters; ++index) {
    uint32_t pair = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = Layout::column_of(thread, index) + half;
      pair |= rows[index % 2].read(column, StandardRow<F>{}.code(lead + column)) << (16 * half);
    }
    const auto put = [&](uint32_t* words, int place, int lowest, int count) {
      words[place / 16] |= (pair >> lowest & ((1U << count) - 1) * 0x10001U) << (place % 16);
    };
    const bool is_high = Layout::extra_is_high(index);
    put(main.words, Layout::main_place(index), is_high ? 0 : Layout::kExtraBits, Layout::kMainBits);
    put(extra.words, Layout::extra_place(index), is_high ? Layout::kMainBits : 0,
        Layout::kExtraBits);
  }
  reinterpret_cast<Share<Layout::kMainBits>*>(tile)[thread] = main;
  if constexpr (Layout::kExtraBits > 0)
    reinterpret_cast<decltype(extra)*>(tile + Layout::kExtraStart)[thread] = extra;
}

/// Each row has two threads, which take its groups in turn.
template <class F>
TB_DEVICE void pack_scales(const Params& p, const Position& first, uint8_t* panel) {
  constexpr StandardRow<F> kFrom;
  const TileRow<F> to{static_cast<int>(threadIdx.x % kTileRows), p.columns};
  const PaddedRow<F> row(p, first.row + to.row, first.column);
  const int lead = static_cast<uint64_t>(first.column) % F::kValues;
#pragma unroll
  for (int i = 0; i < PackedTile<F>::kGroups / 2; ++i) {
    const int column = (2 * i + threadIdx.x / kTileRows) * F::kGroup;
    const int group = (lead + column) / F::kGroup;
    const int64_t packed_group = (first.column + column) / F::kGroup;
    if constexpr (kHasSubScales<F>) {
      const Field sub_min = to.sub_min(packed_group);
      uint8_t entry[2] = {static_cast<uint8_t>(row.read(column, kFrom.sub_scale(group)))};
      entry[PackedTile<F>::kEntryBytes - 1] |= row.read(column, kFrom.sub_min(group))
                                               << sub_min.low.shift;
#pragma unroll
      for (int byte = 0; byte < PackedTile<F>::kEntryBytes; ++byte)
        panel[to.sub_scale(packed_group).low.byte + byte] = entry[byte];
    }
    if (group % F::kGroups != 0) continue;
    const int block = group / F::kGroups;
    write(panel, to.scale(packed_group / F::kGroups), row.read(column, kFrom.scale(block)));
    write(panel, to.min(packed_group / F::kGroups), row.read(column, kFrom.min(block)));
  }
}

/// A CTA to a packed tile. It writes every byte, padding included.
__global__ void __launch_bounds__(kTileThreads) pack_tiles(const __grid_constant__ Params p) {
  const auto row_tiles = static_cast<uint32_t>(ceil_div(p.columns, kTileColumns));
  const int64_t tile = blockIdx.x % row_tiles;
  const Position first{0, int64_t{blockIdx.x / row_tiles} * kTileRows, tile * kTileColumns};
  uint8_t* panel = p.job.packed + first.row / kTileRows * p.panel_stride;
  ptx::wait_and_launch_dependents();
  visit_gguf(p.job.format, [&]<class F>(F) {
    pack_codes<F>(p, first, panel + tile * TileRow<F>::kTileBytes);
    pack_scales<F>(p, first, panel);
  });
}

/// A thread to a block.
__global__ void __launch_bounds__(kTileThreads) unpack_blocks(const __grid_constant__ Params p) {
  const MutableView& standard = p.job.standard;
  const int64_t index = int64_t{blockIdx.x} * kTileThreads + threadIdx.x;
  const int64_t row = index % standard.shape.rows;
  const int64_t block = index / standard.shape.rows;
  const uint8_t* panel = p.job.packed + row / kTileRows * p.panel_stride;
  ptx::wait_and_launch_dependents();
  visit_gguf(p.job.format, [&]<class F>(F) {
    if (block * F::kValues >= p.columns) return;
    copy_block<F>(
        block, panel, TileRow<F>{static_cast<int>(row % kTileRows), p.columns},
        StridedBytes<uint8_t>{element<uint8_t>(standard, {0, row, 0}), standard.strides.column},
        StandardRow<F>{});
  });
}

Params params_for(const Reorder& job) {
  const Format& format = formats()[job.format];
  const int64_t columns = job.standard.shape.columns / format.type_size * format.block_size;
  return {job, columns, job.order.panel_stride(format, columns)};
}

}  // namespace

void pack_gguf(const Reorder& job, const Queue& queue) {
  const Params params = params_for(job);
  const int64_t panels = ceil_div(job.standard.shape.rows, kTileRows);
  launch<pack_tiles>({panels * ceil_div(params.columns, kTileColumns), kTileThreads}, params,
                     queue);
}

void unpack_gguf(const Reorder& job, const Queue& queue) {
  const int64_t blocks = job.standard.shape.count() / formats()[job.format].type_size;
  launch<unpack_blocks>({ceil_div(blocks, kTileThreads), kTileThreads}, params_for(job), queue);
}

}  // namespace tightbit::cuda
