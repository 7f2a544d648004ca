// One task's walk through a product: for each item, for each chunk of K, for each tile of tokens.
#include <algorithm>

#include "cpu/matmul/group.h"
#include "cpu/matmul/plan.h"

namespace tightbit::cpu {
namespace {

/// The weight's tables that the tiles read, for one group.
struct ChunkTables {
  GroupTable<ScaleEntries> scales;
  GroupTable<ZeroPointEntries> zero_points;
};

static_assert(kSplitColumns == kNibbleChunkColumns);

class Task {
 public:
  Task(const Plan& plan, const Activations& x, const TaskScratch& scratch)
      : plan_(plan),
        product_(plan.product),
        loops_(plan.loops),
        code_bits_(code_bits(plan.product.w.format)),
        chunk_runs_(plan.chunk_columns / loops_.run_values),
        chunk_segments_(plan.chunk_columns / plan.segment_columns),
        segment_runs_(plan.segment_columns / loops_.run_values),
        alike_segments_(columns_under_one_scale(product_.x, plan.chunk_columns) /
                        plan.segment_columns),
        x_(x),
        scratch_(scratch) {
    std::fill_n(scratch.sums, plan.sum_count(), 0.0F);
  }

  /// Returns the next item, which it takes just in time to prefetch that one's first chunk.
  int64_t run(int64_t index, UntakenItems& untaken) const {
    const Item item = plan_.item(index);
    const Group& group = item.group;
    const ChunkTables tables{{product_.w.block_scale, group, plan_.kernels},
                             {product_.w.zero_point, group, plan_.kernels}};
    const Tiling tiling(item.tokens, plan_.tiles.max_tokens);
    // Each tile prefetches its share of the next chunk.
    Tile tile{.segment_stride = product_.m,
              .pace = min_of(ceil_div(chunk_bytes(), tiling.tiles * chunk_runs_), kLineBytes),
              .alike_segments = alike_segments_};
    const uint8_t* steps = x_.steps + item.first_token * kChunkRowBytes;
    const TokenSegment* segments = x_.segments + item.first_token;
    for (int64_t column = 0; column < product_.k; column += plan_.chunk_columns) {
      if (scratch_.staged != nullptr && column % Plan::kStagedColumns == 0) stage(group, column);
      const bool is_last = column + plan_.chunk_columns >= product_.k;
      if (is_last) {
        index = untaken.take();
        plan_.prefetch_ending(item);
      }
      const Group next_group = is_last ? plan_.item(index).group : group;
      const Position next{0, next_group.first, is_last ? 0 : column + plan_.chunk_columns};
      locate(next_group, next.column, tile.ahead);
      read_chunk(group, tables, column, next, tile.w);
      if (plan_.reads_scale_codes)
        tile.scales_ahead = static_cast<const uint8_t*>(tables.scales.address_of(next));
      tile.x = steps;
      tile.segments = segments;
      multiply(tile, tiling);
      for (const Stray stray : plan_.strays(column)) add_stray(tile.w, tables, column, stray);
      steps += product_.m * kChunkRowBytes;
      segments += product_.m * chunk_segments_;
    }
    plan_.finish(item, scratch_.sums);
    return index;
  }

 private:
  /// Of one row of the weight.
  [[nodiscard]] int64_t bytes_in(int64_t columns) const { return columns * code_bits_ / 8; }

  /// Of one panel.
  [[nodiscard]] int chunk_bytes() const { return chunk_runs_ * kLineBytes; }

  [[nodiscard]] int64_t staged_stride() const {
    return kPackedOrder.panel_stride(bytes_in(min_of<int64_t>(product_.k, Plan::kStagedColumns)));
  }

  /// Packs part of a row-major weight.
  void stage(const Group& group, int64_t column) const {
    const Operand& w = product_.w;
    const int64_t columns = min_of<int64_t>(Plan::kStagedColumns, product_.k - column);
    for (int panel = 0; panel < group.panels; ++panel) {
      const int row = panel * kPanelChannels;
      plan_.kernels.pack_panel(w.data + (group.first + row) * w.stride + bytes_in(column), w.stride,
                               min_of(kPanelChannels, group.channels - row), bytes_in(columns),
                               scratch_.staged + panel * staged_stride());
    }
  }

  /// A group that is short of panels repeats its last one, whose extra sums are never written.
  void locate(const Group& group, int64_t column, const uint8_t* (&panels)[kGroupPanels]) const {
    const bool staged = scratch_.staged != nullptr;
    const int64_t stride = staged ? staged_stride() : product_.w.stride;
    const uint8_t* first =
        staged ? scratch_.staged + bytes_in(column % Plan::kStagedColumns) * kPanelChannels
               : product_.w.data + group.first / kPanelChannels * stride +
                     bytes_in(column) * kPanelChannels;
    for (int p = 0; p < kGroupPanels; ++p) panels[p] = first + min_of(p, group.panels - 1) * stride;
  }

  /// It is filled in where the tiles read it: to copy it there would stall on these stores.
  void read_chunk(const Group& group, const ChunkTables& tables, int64_t column,
                  const Position& next, WeightChunk& chunk) const {
    const int columns = static_cast<int>(min_of<int64_t>(plan_.chunk_columns, product_.k - column));
    const bool is_whole = columns == plan_.chunk_columns;
    chunk.runs = is_whole ? chunk_runs_ : ceil_div(columns, loops_.run_values);
    chunk.segment_runs = segment_runs_;
    chunk.scales = scratch_.scales;
    chunk.zero_points = scratch_.zero_points;
    chunk.table_shift = plan_.table_shift;
    locate(group, column, chunk.panels);
    if (plan_.reads_scale_codes) {
      const int blocks = is_whole ? chunk_segments_ : columns / plan_.segment_columns;
      chunk.scale_codes =
          tables.scales.codes(tables.scales.block_of(column), blocks, scratch_.scale_codes);
    }

    // A table that does not change along K is read for the first chunk, and kept.
    const auto read = [&](const auto& table, float* out) {
      if (out != nullptr && (column == 0 || table.varies_along_rows())) {
        table.read_segments(column, columns, plan_.segment_columns << plan_.table_shift, next, out);
      }
    };
    read(tables.scales, scratch_.scales);
    read(tables.zero_points, scratch_.zero_points);
    if (plan_.expands) expand(chunk);
  }

  void expand(WeightChunk& chunk) const {
    const float* scales = chunk.scales;
    if (!plan_.folds_scales) chunk.scales = nullptr;
    loops_.expand(chunk, scratch_.expanded);
    if (plan_.folds_scales) chunk.segment_runs = chunk.runs;
    chunk.scales = plan_.folds_scales ? nullptr : scales;
    for (int p = 0; p < kGroupPanels; ++p) {
      chunk.panels[p] = scratch_.expanded + p * kExpandedPanelBytes;
    }
  }

  /// `chunk` starts at `column`.
  void add_stray(WeightChunk chunk, const ChunkTables& tables, int64_t column, Stray stray) const {
    alignas(kLineBytes) PerChannel<float> scales;
    if (plan_.reads_scale_codes) {
      tables.scales.read(tables.scales.block_of(column + stray.column), scales.data());
      chunk.scales = scales.data();
    } else {
      const int entry =
          (stray.column / plan_.segment_columns >> plan_.table_shift) * kGroupChannels;
      chunk.scales += entry;
      if (chunk.zero_points != nullptr) chunk.zero_points += entry;
    }
    loops_.add_stray(chunk, stray, scratch_.sums + Division::kStraySums);
  }

  void multiply(Tile& tile, const Tiling& tiling) const {
    const int share = tile.pace * tile.w.runs;
    float* sums = scratch_.sums;
    for (int index = 0, fetched = 0; index < tiling.tiles; ++index) {
      const int count = tiling.tokens(index);
      tile.sums = sums;
      plan_.tiles.by_tokens[count - 1](tile);
      tile.x += count * kChunkRowBytes;
      tile.segments += count;
      sums += count * kGroupChannels;
      fetched += share;
      if (fetched < chunk_bytes()) {
        for (const uint8_t*& ahead : tile.ahead) ahead += share;
      }
    }
  }

  const Plan& plan_;
  const Matmul& product_;
  const ProductKernels& loops_;
  int code_bits_;
  int chunk_runs_;
  int chunk_segments_;
  int segment_runs_;
  int alike_segments_;
  const Activations& x_;
  const TaskScratch& scratch_;
};

}  // namespace

void multiply_items(const Plan& plan, const Activations& x, const TaskScratch& scratch,
                    int64_t first, UntakenItems& untaken) {
  const Task task(plan, x, scratch);
  for (int64_t item = first; item < plan.items;) item = task.run(item, untaken);
}

}  // namespace tightbit::cpu
