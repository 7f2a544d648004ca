// The driver's plan for a weight of codes whose scales are in tables: FP8, INT8, INT4, NF4, NVFP4
// and MX.
#pragma once

#include "cpu/matmul/group_table.h"

namespace tightbit::cpu {

/// Whether the microkernels see the weight's zero points. An exact integer accumulator is corrected
/// in the epilogue instead.
inline bool microkernels_take_zero_points(const Matmul& product) {
  return product.w.zero_point.present() && !product.has_integer_sums();
}

/// The most columns, up to `columns` and dividing it, within which no block scale changes.
int segment_columns(const Matmul& product, int columns);

struct CodesPlan : Partition {
  struct Activations {
    Activations(const CodesPlan& plan, Arena& arena);

    /// [chunk][token][kChunkRowBytes]: the micro-tiles of one chunk read consecutive memory.
    uint8_t* steps;
    /// [segment][token]
    TokenSegment* segments;
  };

  /// [segment of the chunk][kGroupChannels]. What a product does not need is null.
  struct Tables {
    Tables(const CodesPlan& plan, Arena& arena);

    float* scales = nullptr;
    float* zero_points = nullptr;
    /// The scales' own bytes, unless they are packed in that order already.
    uint8_t* scale_codes = nullptr;
  };

  class Reader;

  CodesPlan(const Partition& partition, const ProductKernels& loops);

  void prepare_chunk(const Activations& out, int64_t token, int64_t chunk) const;
  void pack_panel(const uint8_t* rows, int count, int64_t bytes, uint8_t* panel) const {
    kernels.pack_panel(rows, product.w.stride, count, bytes, panel);
  }

  const ProductKernels& loops;
  /// Whether block scales go into expanded weights, which is done only where it is exact.
  bool folds_scales;
  int segment_columns;
  /// Whether the microkernels are `loops.fp4`.
  bool reads_scale_codes;
  const Microkernels<MicroTile>& microkernels;
  // Divisions that each chunk would repeat. See MicroTile and WeightChunk.
  int chunk_runs;
  int chunk_segments;
  int segment_runs;
  int alike_segments;
  int table_shift;
};

class CodesPlan::Reader {
 public:
  /// Each of the `micro_tiles` of a chunk prefetches its share of the next.
  Reader(const CodesPlan& plan, const Activations& x, const Tables& tables, const WorkTile& work,
         int micro_tiles)
      : tile{.segment_stride = plan.product.m,
             .pace = ceil_div(kLineBytes, micro_tiles),
             .alike_segments = plan.alike_segments},
        plan_(plan),
        tables_(tables),
        steps_(x.steps + work.first_token * kChunkRowBytes),
        segments_(x.segments + work.first_token),
        scales_(plan.product.w.block_scale, work.group, plan.kernels),
        zero_points_(plan.product.w.zero_point, work.group, plan.kernels) {}

  /// Fills in all but the panels and the accumulators. `next` is where the next chunk starts.
  void load(int64_t chunk, const Position& next) {
    const int64_t column = chunk * plan_.chunk_columns;
    const int columns = plan_.columns_in(chunk);
    const bool is_whole = columns == plan_.chunk_columns;
    tile.x = steps_ + chunk * plan_.product.m * kChunkRowBytes;
    tile.segments = segments_ + chunk * plan_.product.m * plan_.chunk_segments;
    // It is filled in where the microkernels read it: to copy it there would stall on these stores.
    WeightChunk& w = tile.w;
    w.runs = is_whole ? plan_.chunk_runs : ceil_div(columns, plan_.loops.run_values);
    w.segment_runs = plan_.segment_runs;
    w.scales = tables_.scales;
    w.zero_points = tables_.zero_points;
    w.table_shift = plan_.table_shift;
    if (plan_.reads_scale_codes) {
      const int blocks = is_whole ? plan_.chunk_segments : columns / plan_.segment_columns;
      w.scale_codes = scales_.codes(scales_.block_of(column), blocks, tables_.scale_codes);
      tile.scales_ahead = static_cast<const uint8_t*>(scales_.address_of(next));
    }
    // A table that does not change along K is read for the first chunk, and kept.
    const auto read = [&](const auto& table, float* out) {
      if (out != nullptr && (column == 0 || table.varies_along_rows()))
        table.read_segments(column, columns, plan_.segment_columns << plan_.table_shift, next, out);
    };
    read(scales_, tables_.scales);
    read(zero_points_, tables_.zero_points);
  }

  void expand(uint8_t* out) {
    WeightChunk& w = tile.w;
    if (!plan_.folds_scales) w.scales = nullptr;
    plan_.loops.expand(w, out);
    if (plan_.folds_scales) w.segment_runs = w.runs;
    w.scales = plan_.folds_scales ? nullptr : tables_.scales;
  }

  /// Of each panel, by one micro-tile.
  [[nodiscard]] int prefetched_bytes() const { return tile.pace * tile.w.runs; }

  void skip_tokens(int tokens) {
    tile.x += tokens * kChunkRowBytes;
    tile.segments += tokens;
  }

  /// The chunk starts at `column`.
  void add_outlier(int64_t column, Outlier outlier, float* acc) const {
    WeightChunk w = tile.w;
    alignas(kLineBytes) PerChannel<float> scales;
    if (plan_.reads_scale_codes) {
      scales_.read(scales_.block_of(column + outlier.column), scales.data());
      w.scales = scales.data();
    } else {
      const int entry = (outlier.column / plan_.segment_columns >> w.table_shift) * kGroupChannels;
      w.scales += entry;
      if (w.zero_points != nullptr) w.zero_points += entry;
    }
    plan_.loops.add_outlier(w, outlier, acc);
  }

  MicroTile tile;

 private:
  const CodesPlan& plan_;
  const Tables& tables_;
  const uint8_t* steps_;
  const TokenSegment* segments_;
  GroupTable<ScaleEntries> scales_;
  GroupTable<ZeroPointEntries> zero_points_;
};

}  // namespace tightbit::cpu
