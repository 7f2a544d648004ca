// The driver's plan for a weight of GGUF's blocks, which hold their own scales.
#pragma once

#include "cpu/matmul/gguf_microkernels.h"
#include "cpu/matmul/partition.h"

namespace tightbit::cpu {

/// Whether each of the activations' scales covers whole sub-blocks.
bool scales_whole_sub_blocks(const Operand& x);

struct GgufPlan : Partition {
  struct Activations {
    Activations(const GgufPlan& plan, Arena& arena)
        : chunks(arena.take<uint8_t>(plan.chunks * plan.product.m * plan.loops.token_bytes)) {}

    /// [chunk][token][GgufKernels::token_bytes]
    uint8_t* chunks;
  };

  struct Tables {
    Tables(const GgufPlan& /*plan*/, Arena& arena) : scales(arena.take<ChunkScales>(1)) {}

    ChunkScales* scales;
  };

  class Reader;

  GgufPlan(const Partition& partition, const GgufKernels& loops);

  void prepare_chunk(const Activations& out, int64_t token, int64_t chunk) const;
  void pack_panel(const uint8_t* rows, int count, int64_t bytes, uint8_t* panel) const;

  const GgufKernels& loops;
  const Microkernels<GgufMicroTile>& microkernels;
  int segment_sub_blocks;
};

/// See CodesPlan::Reader. The scales lie among the codes, so whatever reads those reads them too.
class GgufPlan::Reader {
 public:
  Reader(const GgufPlan& plan, const Activations& x, const Tables& tables, const WorkTile& work,
         int micro_tiles)
      : tile{.w = {.scales = tables.scales},
             .segment_sub_blocks = plan.segment_sub_blocks,
             .pace = ceil_div(plan.chunk_bytes, micro_tiles * kChunkSubBlocks)},
        plan_(plan),
        x_(x.chunks + work.first_token * plan.loops.token_bytes) {}

  void load(int64_t chunk, const Position& /*next*/) {
    tile.w.sub_blocks = plan_.columns_in(chunk) / kSubBlockColumns;
    tile.offset_groups = tile.w.sub_blocks * plan_.loops.sub_block_offsets;
    tile.x = x_ + chunk * plan_.product.m * plan_.loops.token_bytes;
  }
  void expand(uint8_t* out) const { plan_.loops.expand(tile.w, out); }
  [[nodiscard]] int prefetched_bytes() const { return tile.pace * kChunkSubBlocks; }
  void skip_tokens(int tokens) { tile.x += tokens * plan_.loops.token_bytes; }
  void add_outlier(int64_t /*column*/, Outlier outlier, float* acc) const {
    plan_.loops.add_outlier(tile.w, outlier, acc);
  }

  GgufMicroTile tile;

 private:
  const GgufPlan& plan_;
  const uint8_t* x_;
};

}  // namespace tightbit::cpu
