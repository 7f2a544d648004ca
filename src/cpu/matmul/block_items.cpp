// One task's walk through a product with GGUF's blocks: for each item, for each chunk of K, for
// each tile of tokens.
#include <algorithm>

#include "cpu/block_panels.h"
#include "cpu/matmul/block_plan.h"

namespace tightbit::cpu {
namespace {

static_assert(kSplitColumns == kBlockChunkColumns);

class Task {
 public:
  Task(const BlockPlan& plan, const BlockPlan::Shared& x, const BlockPlan::Own& scratch)
      : plan_(plan), product_(plan.product), loops_(plan.loops), x_(x), scratch_(scratch) {
    std::fill_n(scratch.sums, plan.sum_count(), 0.0F);
  }

  /// Returns the next item, which it takes just in time to prefetch that one's first chunk.
  int64_t run(int64_t index, UntakenItems& untaken) const {
    const Item item = plan_.item(index);
    const Tiling tiling(item.tokens, tile_kernels().max_tokens);
    BlockTile tile{.w = {.scales = scratch_.scales},
                   .segment_slabs = plan_.segment_slabs,
                   .pace = ceil_div(chunk_bytes(), tiling.tiles * kChunkSlabs)};
    for (int64_t column = 0; column < product_.k; column += kBlockChunkColumns) {
      if (scratch_.staged != nullptr && column % Division::kStagedColumns == 0)
        stage(item.group, column);
      if (column + kBlockChunkColumns < product_.k) {
        locate(item.group, column + kBlockChunkColumns, tile.ahead);
      } else {
        index = untaken.take();
        plan_.prefetch_ending(item);
        locate(plan_.item(index).group, 0, tile.ahead);
      }
      read(item.group, column, tile.w);
      tile.offset_groups = tile.w.slabs * loops_.slab_offsets;
      tile.x = x_.chunks +
               (column / kBlockChunkColumns * product_.m + item.first_token) * loops_.token_bytes;
      multiply(tile, tiling);
      for (const Stray stray : plan_.strays(column))
        loops_.add_stray(tile.w, stray, scratch_.sums + Division::kStraySums);
    }
    plan_.finish(item, scratch_.sums);
    return index;
  }

 private:
  /// Of one panel.
  [[nodiscard]] int chunk_bytes() const { return plan_.chunk_row_bytes * kPanelChannels; }

  [[nodiscard]] const BlockTileKernels& tile_kernels() const {
    return plan_.expands ? loops_.expanded : loops_.direct;
  }

  /// Packs part of a row-major weight.
  void stage(const Group& group, int64_t column) const {
    const Operand& w = product_.w;
    const int64_t columns = min_of<int64_t>(Division::kStagedColumns, product_.k - column);
    for (int panel = 0; panel < group.panels; ++panel) {
      const int row = panel * kPanelChannels;
      pack_block_panel(w.format,
                       {w.data + (group.first + row) * w.stride + plan_.bytes_in(column), w.stride,
                        1, min_of(kPanelChannels, group.channels - row), plan_.bytes_in(columns)},
                       scratch_.staged + panel * plan_.staged_stride());
    }
  }

  /// A group that is short of panels repeats its last one, whose extra sums are never written.
  void locate(const Group& group, int64_t column, const uint8_t* (&panels)[kGroupPanels]) const {
    const bool staged = scratch_.staged != nullptr;
    const int64_t stride = staged ? plan_.staged_stride() : product_.w.stride;
    const uint8_t* first =
        staged ? scratch_.staged : product_.w.data + group.first / kPanelChannels * stride;
    first += plan_.bytes_in(staged ? column % Division::kStagedColumns : column) * kPanelChannels;
    for (int p = 0; p < kGroupPanels; ++p) panels[p] = first + min_of(p, group.panels - 1) * stride;
  }

  void read(const Group& group, int64_t column, BlockChunk& chunk) const {
    locate(group, column, chunk.panels);
    chunk.slabs = plan_.slabs_at(column);
    if (!plan_.expands) return;
    loops_.expand(chunk, scratch_.expanded);
    for (int p = 0; p < kGroupPanels; ++p)
      chunk.panels[p] = scratch_.expanded + p * loops_.expanded_panel_bytes;
  }

  /// Each tile prefetches its share of the next chunk.
  void multiply(BlockTile& tile, const Tiling& tiling) const {
    const int share = tile.pace * kChunkSlabs;
    tile.sums = scratch_.sums;
    for (int index = 0; index < tiling.tiles; ++index) {
      const int tokens = tiling.tokens(index);
      tile_kernels().by_tokens[tokens - 1](tile);
      tile.x += tokens * loops_.token_bytes;
      tile.sums += tokens * kGroupChannels;
      if ((index + 1) * share < chunk_bytes()) {
        for (const uint8_t*& ahead : tile.ahead) ahead += share;
      }
    }
  }

  const BlockPlan& plan_;
  const Matmul& product_;
  const BlockKernels& loops_;
  const BlockPlan::Shared& x_;
  const BlockPlan::Own& scratch_;
};

}  // namespace

void multiply_items(const BlockPlan& plan, const BlockPlan::Shared& x,
                    const BlockPlan::Own& scratch, int64_t first, UntakenItems& untaken) {
  const Task task(plan, x, scratch);
  for (int64_t item = first; item < plan.items;) item = task.run(item, untaken);
}

}  // namespace tightbit::cpu
