// The copies that fill a stage with the operand that gives `wgmma` its rows. That is nearly always
// the weight, as weights/stage.h lays it out.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/tensor_map.h"
#include "cuda/weights/stage.h"

namespace tightbit::cuda {

class OperandFeed {
 public:
  /// For an operand [rows, k], in stages of `channels` rows by `depth` columns.
  OperandFeed(const Operand& w, int64_t rows, int64_t k, int channels, int depth)
      : stage_{channels / fragments::kUnitRows, depth} {
    if (w.order.planes == Planes::units) {
      map_planes(w, rows, k);
      return;
    }
    if (w.order.fragments == Fragments::none) {
      row_bytes_ = static_cast<int>(w.row_bytes(depth));
      bytes_ = channels * row_bytes_;
      codes_ = tensor_map(w, rows, k, {channels, row_bytes_});
      return;
    }
    // A row of these maps is a whole panel.
    const auto map_panels = [&](const void* data, int64_t stride, int box_bytes) {
      return tensor_map({data, ceil_div(rows, fragments::kUnitRows), stride, stride},
                        {stage_.panels, box_bytes, /*swizzled=*/false});
    };
    const int entries = stage_.panel_entries(w);
    const int scale_size = w.block_scale.entries.bytes();
    scale_bytes_ = entries * scale_size;
    zero_point_bytes_ = w.zero_point.present() ? entries : 0;
    stages_to_a_scale_ =
        static_cast<uint32_t>(max_of<int64_t>(w.block_scale.block_columns / depth, 1));
    bytes_ = stage_.scales() + stage_.panels * (scale_bytes_ + zero_point_bytes_);
    codes_ = line_map({w.data, ceil_div(rows, fragments::kUnitRows), w.stride, w.stride},
                      fragments::kUnitBytes, {stage_.panels, stage_.codes(1)});
    scales_ = map_panels(w.block_scale.data, w.block_scale.strides.row * scale_size, scale_bytes_);
    if (w.zero_point.present())
      zero_points_ = map_panels(w.zero_point.data, w.zero_point.strides.row, entries);
  }

  /// What one `load` brings.
  [[nodiscard]] TB_DEVICE int bytes() const { return bytes_; }

  TB_DEVICE void prefetch_maps() const {
    ptx::prefetch_map(codes_);
    if (scale_bytes_ > 0) ptx::prefetch_map(scales_);
    if (zero_point_bytes_ > 0) ptx::prefetch_map(zero_points_);
  }

  /// Starts the copies of the `step`th stage along K.
  template <Source From, int Depth>
  TB_DEVICE void load(ptx::SharedAddress to, int step, int channel, ptx::Barrier& landed,
                      uint64_t policy) const {
    if constexpr (From == Source::planes) {
      const int panel = channel / gguf::kUnitRows;
      ptx::load_lines(to, codes_, step * (Depth / kSliceColumns) * kUnitLines, panel, landed,
                      policy);
      if (scale_bytes_ == 0) return;
      // The next stages want the same header, so it should stay in the cache.
      const int block = static_cast<uint32_t>(step) / (gguf::kHeaderColumns / Depth);
      ptx::load_box(to + row_bytes_ * stage_.panels, scales_,
                    {block * (scale_bytes_ / kPlainBoxElement), panel}, landed);
    } else if constexpr (is_in_fragments(From)) {
      constexpr int kSlices = Depth / kSliceColumns;
      const int panel = channel / fragments::kUnitRows;
      const auto copy = [&](int offset, const CUtensorMap& map, int index, int bytes) {
        ptx::load_box(to + offset, map, {index * (bytes / kPlainBoxElement), panel}, landed,
                      policy);
      };
      ptx::load_lines(to, codes_, step * kSlices, panel, landed, policy);
      const uint32_t index = step;
      const int column =
          stages_to_a_scale_ <= 2 ? index >> (stages_to_a_scale_ - 1) : index / stages_to_a_scale_;
      copy(stage_.scales(), scales_, column, scale_bytes_);
      if (zero_point_bytes_ > 0)
        copy(stage_.zero_points(), zero_points_, column, zero_point_bytes_);
    } else {
      ptx::load_box(to, codes_, {step * row_bytes_, channel}, landed, policy);
    }
  }

 private:
  /// Any unit is this many lines of a size that the copy engine takes.
  static constexpr int kUnitLines = 4;

  void map_planes(const Operand& w, int64_t rows, int64_t k) {
    const PlaneStage stage{unit_sizes(w.format), stage_.panels, stage_.depth};
    const int64_t panels = ceil_div(rows, gguf::kUnitRows);
    const int64_t headers = stage.sizes.headers_start(k);
    bytes_ = stage.bytes();
    row_bytes_ = stage.units(1);
    scale_bytes_ = stage.sizes.header_bytes;
    codes_ = line_map({w.data, panels, headers, w.stride}, stage.sizes.unit_bytes / kUnitLines,
                      {stage.panels, row_bytes_});
    if (scale_bytes_ == 0) return;
    scales_ = tensor_map({w.data + headers, panels, w.stride - headers, w.stride},
                         {stage.panels, scale_bytes_, /*swizzled=*/false});
  }

  CUtensorMap codes_{};
  CUtensorMap scales_{};
  CUtensorMap zero_points_{};
  FragmentStage stage_;
  int bytes_ = 0;
  int row_bytes_ = 0;
  // Of one panel.
  int scale_bytes_ = 0;
  int zero_point_bytes_ = 0;
  uint32_t stages_to_a_scale_ = 1;
};

}  // namespace tightbit::cuda
