// The copies that fill a stage with the operand that gives `wgmma` its rows. That is nearly always
// the weight, as weights/stage.h lays it out.
//
// One thread starts them all, and its instructions do not overlap. With small stages it is the
// limit, so the host works out all that it can.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/tensor_map.h"
#include "cuda/weights/stage.h"

namespace tightbit::cuda {

/// Division by one product, for a dividend and a divisor whose product is under 2^31.
class SmallDivisor {
 public:
  explicit SmallDivisor(int64_t divisor = 1)
      : inverse_(
            static_cast<uint32_t>(((int64_t{1} << 31) - 1) / max_of<int64_t>(divisor, 1) + 1)) {}

  [[nodiscard]] TB_DEVICE uint32_t divide(uint32_t dividend) const {
    return __umulhi(2 * dividend, inverse_);
  }

 private:
  uint32_t inverse_;
};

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
      // Any other rows of a stage keep what they held, and nothing reads their sums.
      const auto box_rows = static_cast<int>(min_of<int64_t>(channels, rows));
      bytes_ = box_rows * row_bytes_;
      codes_ = tensor_map(w, rows, k, {box_rows, row_bytes_});
      return;
    }
    // A row of these maps is a whole panel.
    const auto map_panels = [&](const void* data, int64_t stride, int box_bytes) {
      return tensor_map({data, ceil_div(rows, fragments::kUnitRows), stride, stride},
                        {stage_.panels, box_bytes, /*swizzled=*/false});
    };
    const int entries = stage_.panel_entries(w);
    const int scale_size = w.block_scale.entries.bytes();
    const int scale_bytes = entries * scale_size;
    const int zero_point_bytes = w.zero_point.present() ? entries : 0;
    scale_width_ = scale_bytes / kPlainBoxElement;
    zero_point_width_ = zero_point_bytes / kPlainBoxElement;
    stages_to_a_scale_ = SmallDivisor(w.block_scale.block_columns / depth);
    scales_start_ = stage_.scales();
    zero_points_start_ = stage_.zero_points();
    bytes_ = stage_.scales() + stage_.panels * (scale_bytes + zero_point_bytes);
    codes_ = line_map({w.data, ceil_div(rows, fragments::kUnitRows), w.stride, w.stride},
                      fragments::kUnitBytes, {stage_.panels, stage_.codes(1)});
    scales_ = map_panels(w.block_scale.data, w.block_scale.strides.row * scale_size, scale_bytes);
    if (w.zero_point.present())
      zero_points_ = map_panels(w.zero_point.data, w.zero_point.strides.row, entries);
  }

  /// What one `load` brings.
  [[nodiscard]] TB_DEVICE int bytes() const { return bytes_; }

  TB_DEVICE void prefetch_maps() const {
    ptx::prefetch_map(codes_);
    if (scale_width_ > 0) ptx::prefetch_map(scales_);
    if (zero_point_width_ > 0) ptx::prefetch_map(zero_points_);
  }

  /// Starts the copies of the `step`th stage along K.
  template <Source From, int Depth>
  TB_DEVICE void load(ptx::SharedAddress to, uint32_t step, uint32_t channel, ptx::Barrier& landed,
                      ptx::Reuse reuse) const {
    constexpr int kSlices = Depth / kSliceColumns;
    const int panel = channel / fragments::kUnitRows;
    if constexpr (From == Source::planes) {
      ptx::load_lines(to, codes_, step * kSlices * kUnitLines, panel, landed, reuse);
      if (scale_width_ == 0) return;
      // The next stages want the same header, so it should stay in the cache.
      const int block = step / (gguf::kHeaderColumns / Depth);
      ptx::load_box(to + scales_start_, scales_, {block * scale_width_, panel}, landed);
    } else if constexpr (is_in_fragments(From)) {
      const int column = stages_to_a_scale_.divide(step);
      ptx::load_lines(to, codes_, step * kSlices, panel, landed, reuse);
      ptx::load_box(to + scales_start_, scales_, {column * scale_width_, panel}, landed, reuse);
      if (zero_point_width_ == 0) return;
      ptx::load_box(to + zero_points_start_, zero_points_, {column * zero_point_width_, panel},
                    landed, reuse);
    } else {
      ptx::load_box(to, codes_, {static_cast<int>(step * row_bytes_), static_cast<int>(channel)},
                    landed, reuse);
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
    scales_start_ = stage.header(0);
    scale_width_ = stage.sizes.header_bytes / kPlainBoxElement;
    codes_ = line_map({w.data, panels, headers, w.stride}, stage.sizes.unit_bytes / kUnitLines,
                      {stage.panels, stage.units(1)});
    if (scale_width_ == 0) return;
    scales_ = tensor_map({w.data + headers, panels, w.stride - headers, w.stride},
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
  SmallDivisor stages_to_a_scale_;
};

}  // namespace tightbit::cuda
