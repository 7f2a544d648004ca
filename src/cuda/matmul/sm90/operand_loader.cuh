// The TMA loads that fill a stage with `wgmma`'s A operand. That is nearly always the weight, as
// weights/stage.h lays it out.
//
// One thread issues them all, and each of its instructions waits for the last. With small stages it
// is the limit, so the host works out all that it can, and no branch is left in its loop.
#pragma once

#include "cuda/matmul/common/fast_divisor.h"
#include "cuda/matmul/sm90/tensor_map.h"
#include "cuda/matmul/weights/stage.h"
#include "cuda/ptx/tma.cuh"

namespace tightbit::cuda {

class OperandLoader {
 public:
  /// For an operand [rows, k], in stages of `channels` rows by `stage_k` columns.
  OperandLoader(Scheme scheme, const Operand& w, int64_t rows, int64_t k, int channels, int stage_k,
                const MatrixStack& stack = {})
      : stage_{channels / fragments::kTileRows, stage_k} {
    if (w.order.gguf_order == GgufOrder::tiles) {
      map_gguf(w, rows, k, stack);
      return;
    }
    if (w.order.fragments == Fragments::none) {
      row_bytes_ = static_cast<int>(w.row_bytes(stage_k));
      // Any other rows of a stage keep what they held, and nothing reads their accumulators.
      const auto box_rows = static_cast<int>(min_of<int64_t>(channels, rows));
      bytes_ = box_rows * row_bytes_;
      codes_ = tensor_map(w, rows, k, {box_rows, row_bytes_}, stack);
      if (scheme == Scheme::w4a4) map_swizzled_scales(w.block_scale, rows, {channels, stage_k});
      return;
    }
    // A row of these maps is a whole panel.
    const auto map_panels = [&](const void* data, int64_t stride, int box_bytes) {
      return tensor_map({data, ceil_div(rows, fragments::kTileRows), stride, stride, stack},
                        {stage_.panels, box_bytes, /*swizzled=*/false});
    };
    const int entries = stage_.panel_entries(w);
    const int scale_size = w.block_scale.entries.bytes();
    const int scale_bytes = entries * scale_size;
    const int zero_point_bytes = w.zero_point.present() ? entries : 0;
    scale_width_ = scale_bytes / kPlainBoxElement;
    zero_point_width_ = zero_point_bytes / kPlainBoxElement;
    stages_to_a_scale_ = FastDivisor(w.block_scale.block_columns / stage_k);
    scales_start_ = stage_.scales();
    zero_points_start_ = stage_.zero_points();
    bytes_ = stage_.scales() + stage_.panels * (scale_bytes + zero_point_bytes);
    codes_ = line_map({w.data, ceil_div(rows, fragments::kTileRows), w.stride, w.stride, stack},
                      fragments::kTileBytes, {stage_.panels, stage_.codes(1)});
    scales_ = map_panels(w.block_scale.data, w.block_scale.strides.row * scale_size, scale_bytes);
    if (w.zero_point.present())
      zero_points_ = map_panels(w.zero_point.data, w.zero_point.strides.row, entries);
  }

  /// What one `load` brings.
  [[nodiscard]] TB_DEVICE int bytes() const { return bytes_; }

  TB_DEVICE void prefetch_tensor_maps() const {
    ptx::prefetch_tensor_map(codes_);
    if (scale_width_ > 0) ptx::prefetch_tensor_map(scales_);
    if (zero_point_width_ > 0) ptx::prefetch_tensor_map(zero_points_);
  }

  /// Calls `visitor(load)`, where `load(to, step, landed)` starts the copies of the `step`th stage
  /// along K, for the rows from `channel` on, or from so many later as a fourth argument says. A
  /// stack needs its `ptx::MatrixIndex` too.
  template <Scheme S, int StageK, class Visitor, class... Matrix>
  TB_DEVICE void visit(uint32_t channel, ptx::Reuse reuse, const Visitor& visitor,
                       Matrix... matrix) const {
    const auto with = [&](ptx::Reuse known_reuse, bool has_table) TB_INLINE_LAMBDA {
      visitor([&](ptx::SharedAddress to, uint32_t step, ptx::Mbarrier& landed,
                  uint32_t skipped = 0) TB_INLINE_LAMBDA {
        load<S, StageK>(to, step, channel + skipped, landed, known_reuse, has_table, matrix...);
      });
    };
    // GGUF may have headers, and INT4 zero points.
    const bool has_table =
        S == Scheme::gguf ? scale_width_ > 0 : S == Scheme::w4a16 && zero_point_width_ > 0;
    if (reuse == ptx::Reuse::none)
      return has_table ? with(ptx::Reuse::none, true) : with(ptx::Reuse::none, false);
    has_table ? with(ptx::Reuse::likely, true) : with(ptx::Reuse::likely, false);
  }

 private:
  template <Scheme S, int StageK, class... Matrix>
  TB_DEVICE void load(ptx::SharedAddress to, uint32_t step, uint32_t channel, ptx::Mbarrier& landed,
                      ptx::Reuse reuse, bool has_table, Matrix... matrix) const {
    constexpr int kFragments = StageK / kFragmentK;
    const int panel = channel / fragments::kTileRows;
    landed.arrive_and_expect_tx(bytes_);
    if constexpr (S == Scheme::gguf) {
      ptx::tma_load_lines(to, codes_, step * kFragments * kTileLines, panel, landed, reuse,
                          matrix...);
      // The next stages want the same header, so it should stay in the cache.
      const int block = step / (gguf::kHeaderColumns / StageK);
      if (has_table)
        ptx::tma_load(to + scales_start_, scales_, {block * scale_width_, panel}, landed,
                      ptx::Reuse::likely, matrix...);
    } else if constexpr (is_in_fragments(S)) {
      const int column = stages_to_a_scale_.divide(step);
      ptx::tma_load_lines(to, codes_, step * kFragments, panel, landed, reuse, matrix...);
      ptx::tma_load(to + scales_start_, scales_, {column * scale_width_, panel}, landed, reuse,
                    matrix...);
      if (has_table)
        ptx::tma_load(to + zero_points_start_, zero_points_, {column * zero_point_width_, panel},
                      landed, reuse, matrix...);
    } else {
      ptx::tma_load(to, codes_, {static_cast<int>(step * row_bytes_), static_cast<int>(channel)},
                    landed, reuse, matrix...);
      if constexpr (S == Scheme::w4a4) {
        const ptx::BoxOrigin at{static_cast<int>(step * scale_width_),
                                static_cast<int>(channel / kSwizzleRows)};
        ptx::tma_load(to + scales_start_, scales_, at, landed);
      }
    }
  }

  /// Any packed tile is this many lines of a size that TMA takes.
  static constexpr int kTileLines = 4;

  void map_swizzled_scales(const ScaleTable& table, int64_t rows, const SwizzledStage& stage) {
    bytes_ += stage.bytes() - stage.scales();
    scales_start_ = stage.scales();
    scale_width_ = stage.group_bytes() / kPlainBoxElement;
    scales_ =
        tensor_map({table.data, ceil_div(rows, kSwizzleRows), table.strides.row, table.strides.row},
                   {stage.groups(), stage.group_bytes(), /*swizzled=*/false});
  }

  void map_gguf(const Operand& w, int64_t rows, int64_t k, const MatrixStack& stack) {
    const GgufStage stage{gguf_tile_sizes(w.format), stage_.panels, stage_.stage_k};
    const int64_t panels = ceil_div(rows, gguf::kTileRows);
    const int64_t headers = stage.sizes.headers_start(k);
    bytes_ = stage.bytes();
    scales_start_ = stage.header(0);
    scale_width_ = stage.sizes.header_bytes / kPlainBoxElement;
    codes_ = line_map({w.data, panels, headers, w.stride, stack},
                      stage.sizes.tile_bytes / kTileLines, {stage.panels, stage.tiles(1)});
    if (scale_width_ == 0) return;
    scales_ = tensor_map({w.data + headers, panels, w.stride - headers, w.stride, stack},
                         {stage.panels, stage.sizes.header_bytes, /*swizzled=*/false});
  }

  CUtensorMap codes_{};
  CUtensorMap scales_{};
  CUtensorMap zero_points_{};
  FragmentStage stage_;
  int bytes_ = 0;
  int row_bytes_ = 0;
  // Within a stage.
  int scales_start_ = 0;
  int zero_points_start_ = 0;
  // Of one panel, in the elements of their maps.
  int scale_width_ = 0;
  int zero_point_width_ = 0;
  FastDivisor stages_to_a_scale_;
};

}  // namespace tightbit::cuda
