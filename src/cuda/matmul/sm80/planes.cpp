#include "cuda/matmul/sm80/planes.h"

#include <bit>

namespace tightbit::cuda::mma {
namespace {

int piece_bits(int panel_bytes) {
  return std::countr_zero(static_cast<unsigned>(panel_bytes / kPanelStrips / kPieceBytes));
}

Planes planes_of_fragments(const Operand& w, const FragmentStage& stage) {
  const int64_t block = w.block_scale.block_columns;
  const int columns = static_cast<int>(max_of<int64_t>(kFragmentK / block, 1));
  const auto table = [&](const void* data, int64_t stride, int size, int offset) {
    const int unit = columns * kTableGroup * size;
    return Plane{.data = static_cast<const uint8_t*>(data),
                 .panel_stride = stride * size,
                 .unit_stride = unit,
                 .unit_fragments = FastDivisor(block / kFragmentK),
                 .runs = data == nullptr ? 0 : columns,
                 .piece_bits = piece_bits(kTableGroup * size),
                 .offset = offset,
                 .panel_pitch = stage.panel_entries(w) * size,
                 .fragment_pitch = block <= kFragmentK ? unit : 0};
  };
  return {.codes = {.data = w.data,
                    .panel_stride = w.stride,
                    .unit_stride = fragments::kTileBytes,
                    .runs = 1,
                    .piece_bits = piece_bits(fragments::kTileBytes),
                    .panel_pitch = stage.codes(1),
                    .fragment_pitch = fragments::kTileBytes},
          .tables = {table(w.block_scale.data, w.block_scale.strides.row,
                           w.block_scale.entries.bytes(), stage.scales()),
                     table(w.zero_point.data, w.zero_point.strides.row, 1, stage.zero_points())}};
}

template <class F>
Planes planes_of_gguf(const Matmul& product, const GgufStage& stage) {
  using PackedTile = gguf::PackedTile<F>;
  const gguf::TileSizes sizes = stage.sizes;
  const auto of_tiles = [&](int start, int end) {
    return Plane{.data = product.w.data + start,
                 .panel_stride = product.w.stride,
                 .unit_stride = sizes.tile_bytes,
                 .runs = int{end > start},
                 .piece_bits = end > start ? piece_bits(end - start) : 0,
                 .offset = start,
                 .panel_pitch = stage.tiles(1),
                 .fragment_pitch = sizes.tile_bytes};
  };
  Plane headers;
  if (sizes.header_bytes > 0) {
    headers = {.data = product.w.data + sizes.headers_start(product.k),
               .panel_stride = product.w.stride,
               .unit_stride = sizes.header_bytes,
               .unit_fragments = FastDivisor(gguf::kHeaderColumns / kFragmentK),
               .runs = 1,
               .piece_bits = piece_bits(sizes.header_bytes),
               .offset = stage.header(0),
               .panel_pitch = sizes.header_bytes};
  }
  return {of_tiles(0, PackedTile::kExtraStart),
          of_tiles(PackedTile::kExtraStart, PackedTile::kEntriesStart),
          0,
          {of_tiles(PackedTile::kEntriesStart, sizes.tile_bytes), headers}};
}

}  // namespace

Planes planes_of(const Variant& variant, const Matmul& product, const Layout& layout) {
  const int panels = layout.stage_channels / fragments::kTileRows;
  Planes planes;
  if (variant.scheme == Scheme::w4a16) {
    planes = planes_of_fragments(product.w, {panels, variant.stage_k()});
  } else if (variant.scheme == Scheme::gguf) {
    planes = visit_gguf(product.w.format, [&]<class F>(F) {
      return planes_of_gguf<F>(product, {gguf::PackedTile<F>::kSizes, panels, variant.stage_k()});
    });
  }
  planes.step_stride = planes.codes.unit_stride * layout.k_slices * variant.stage_k() / kFragmentK;
  return planes;
}

}  // namespace tightbit::cuda::mma
