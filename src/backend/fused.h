// The fused ops as a back end receives them.
#pragma once

#include "backend/backend.h"
#include "backend/decoder.h"
#include "numeric/fused.h"

namespace tightbit {

/// How the values come from the inputs. The views have one dtype.
struct FusedOp {
  enum class Kind : uint8_t { rms_norm, silu_mul };

  Kind kind = Kind::rms_norm;
  /// The input of the norm, or the gate.
  View x;
  /// The residual, if `adds_residual`, or what the gate multiplies.
  View other;
  View weight;
  /// It may be `x` or `other`, so an element is written only once it has been read for good.
  MutableView new_residual;
  InverseRms inverse_rms;
  bool adds_residual = false;
  /// See detail::FusedExtras.
  bool rounds_sum = false;
  bool rounds_product = false;
};

struct FusedQuantize {
  FusedOp values;
  /// Its `x` is dense float32, and has no data. Under given scales only its `encode` is set.
  Quantize quantize;
  bool has_given_scales = false;

  /// Whether a row can be encoded with no look at another, under a scale that is simple to find.
  [[nodiscard]] bool rows_stand_alone() const {
    if (!has_given_scales) return quantize.block.batch == 1 && quantize.block.rows == 1;
    const int64_t rows = quantize.encode.scale.block_rows;
    return rows == 1 || rows == ScaleTable::kUndivided;
  }
};

/// What the fused ops ask of a kind of device. No function is given empty work.
class FusedOps {
 public:
  virtual ~FusedOps() = default;

  /// The scratch that `write_codes` needs, or nothing if that cannot do the job. The values are
  /// then written out, and quantized as any others are.
  [[nodiscard]] virtual std::optional<int64_t> scratch_bytes(const FusedQuantize& job,
                                                             const Target& target) const = 0;
  virtual void write_codes(const FusedQuantize& job, std::byte* scratch,
                           const Queue& queue) const = 0;
  /// In row-major order.
  virtual void write_values(const FusedOp& job, float* values, const Queue& queue) const = 0;

  virtual void normalize(const Normalize& job, const Queue& queue) const = 0;
  virtual void rotate(const Rotate& job, const Queue& queue) const = 0;
  virtual void merge(const MergeAttention& job, const Queue& queue) const = 0;

  /// It depends on no address, but for how x is aligned.
  [[nodiscard]] virtual Fusion fusion_of(const FusedProducts& /*job*/,
                                         const Target& /*target*/) const {
    return Fusion::none;
  }
  virtual void multiply(const FusedProducts& /*job*/, const Queue& /*queue*/) const {}
};

}  // namespace tightbit
