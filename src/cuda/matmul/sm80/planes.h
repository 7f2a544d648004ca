// A packed weight as a few arrays, which one routine can copy whatever the format.
#pragma once

#include "cuda/matmul/sm80/config.h"

namespace tightbit::cuda::mma {

inline constexpr int kPanelStrips = fragments::kTileRows / kStripChannels;

/// Codes, scales or the like, as [panel of 64 channels][unit][run][strip][byte]. A unit serves one
/// fragment of 64 columns, or several.
struct Plane {
  const uint8_t* data = nullptr;
  int64_t panel_stride = 0;
  int unit_stride = 0;
  FastDivisor unit_fragments{1};
  /// None if the weight has no such plane.
  int runs = 0;
  /// A strip has two to this power of pieces in each run.
  int piece_bits = 0;
  /// In a stage: its start, and from one panel and one fragment to the next. The last is zero if a
  /// stage's fragments share a unit.
  int offset = 0;
  int panel_pitch = 0;
  int fragment_pitch = 0;
};

struct Planes {
  Plane codes;
  /// GGUF's further bits.
  Plane high_bits;
  /// From a step of a slice to its next, in those two.
  uint32_t step_stride = 0;
  /// The scales, and then the zero points or the headers of GGUF's blocks. Each has at most eight
  /// pieces for a strip and a fragment.
  std::array<Plane, 2> tables;
};

/// Empty, for a weight whose rows are copied as they lie.
Planes planes_of(const Variant& variant, const Matmul& product, const Layout& layout);

}  // namespace tightbit::cuda::mma
