// The inner step of calibrated quantization. The dense linear algebra around it is the caller's.
#pragma once

#include <cstdint>
#include <optional>

#include "tightbit/context.h"
#include "tightbit/format.h"

namespace tightbit::detail {

/// The widest group whose scale can be searched under error feedback.
inline constexpr int kWidestCompensatedGroup = 128;

/// Some columns of a matrix, in the order in which they are to be rounded.
struct PanelOperands {
  /// [N, P] finite float32, with contiguous rows. Each is replaced by its rounding error.
  MutableView values;
  /// [1, P] int32, contiguous: the column of the matrix that each stands for. Any that the matrix
  /// lacks counts as its last.
  View columns;
  /// [1, P] float32, contiguous: the cost of a squared error in each.
  View importance;
  /// [P, P] float32, with contiguous rows. Column j loses [i, j] times the error of each i < j.
  std::optional<View> feedback;
  /// If not zero, each run of this many columns is all those that share a scale, which is chosen
  /// again for the least cost. Otherwise the scales stay.
  std::int64_t group = 0;
};

/// Encodes those columns of `out` again. It must be a single matrix that `quantize` has filled. Its
/// global scale stays, as do the float16 scales of GGUF's blocks of 256. Every device gives the
/// same bytes. Needs no workspace.
void encode_panel(const PanelOperands& panel, const MutableQuantizedView& out,
                  const Context& context = {});

}  // namespace tightbit::detail
