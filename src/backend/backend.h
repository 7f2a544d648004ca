// What the ops ask of a kind of device.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/conversion.h"
#include "backend/matmul.h"
#include "backend/target.h"
#include "base/arena.h"
#include "tightbit/context.h"
#include "tightbit/pack.h"

namespace tightbit {

/// Where a call runs.
struct Queue {
  Device device;
  Target target;
  void* stream = nullptr;
  const Executor* executor = nullptr;
};

/// How one kernel tiles a product. A kernel leaves at zero the fields that it does not use.
struct MatmulConfig {
  int tokens = 0;      ///< Rows of x in a tile.
  int channels = 0;    ///< Rows of w in a tile.
  int split_k = 0;     ///< Parts of a tile's K, whose accumulators are added in order.
  int stages = 0;      ///< Pipeline stages in shared memory.
  int cluster = 0;     ///< CTAs that share an operand by TMA multicast.
  int warpgroups = 0;  ///< Consumer warpgroups in a CTA.
  int stream_k = 0;    ///< 1 if the K tiles of a partial wave are shared evenly among all SMs.

  bool operator==(const MatmulConfig&) const = default;
};

/// One row of a back end's table of matmul kernels. Only `launch` may depend on an address or a
/// stride: a view runs as its dense copy would, and choices are remembered without them.
struct MatmulKernel {
  const char* name = nullptr;
  /// What it is for: the reason that `explain` gives.
  const char* purpose = nullptr;
  /// Set for the slow kernel that takes every product.
  bool is_generic = false;
  /// It is passed over on a target that lacks any of these.
  Features needs;
  /// Each row must start at a multiple of this many bytes. Operands that do not are copied first.
  int row_alignment = 1;
  /// If set, that does not apply to the weight.
  bool takes_any_weight_rows = false;
  /// If set, a weight that is not packed is first put in this order, in the workspace. The back
  /// end's `pack_codes` must then write its padding too.
  const CodeOrder* packs_weight_to = nullptr;
  /// If set, quantized activations arrive as their code values in this type, with their scales.
  /// The scales of a format with a fixed block are folded in, which only bfloat16 can take: so
  /// those arrive as bfloat16, whatever this says. The product is exact.
  std::optional<DType> widen_activations_to;
  /// Folds in the block scales and zero points of any format, though that rounds the values. If
  /// they are to be widened to float32, they stay that.
  bool folds_activation_scales = false;
  /// Whether a grouped kernel takes `groups.gathered`.
  bool gathers = false;

  bool (*accepts)(const Matmul&, const Target&) = nullptr;
  /// Null if it suits all that it accepts. Otherwise the untuned choice may pass it over.
  bool (*suits)(const Matmul&, const Target&) = nullptr;
  /// The untuned choice.
  MatmulConfig (*choose)(const Matmul&, const Target&) = nullptr;
  /// Every valid configuration that is worth timing. Null if `choose` gives the only one.
  std::vector<MatmulConfig> (*candidates)(const Matmul&, const Target&) = nullptr;
  /// Whether the kernel does the pending quantization of x itself. Null if it never does. Under a
  /// static INT8 scale it must then do the work of `propagate_nans` too.
  bool (*quantizes_activations)(const Matmul&, const MatmulConfig&, const Target&) = nullptr;
  /// Whether a grouped kernel can apply `groups.activation` to its outputs. Null if it never can.
  bool (*can_activate)(const Matmul&) = nullptr;
  /// Whether a grouped kernel can apply `groups.weights`. Null if it never can.
  bool (*can_combine)(const Matmul&) = nullptr;
  /// If set, the activations are prepared and multiplied this many tokens at a time, to bound the
  /// workspace. It is a power of two, and at least kSwizzleRows.
  int64_t (*pass_tokens)(const Matmul&, const MatmulConfig&, const Target&) = nullptr;
  /// Null if it needs none.
  int64_t (*scratch_bytes)(const Matmul&, const MatmulConfig&, const Target&) = nullptr;
  /// `scratch` is aligned to Arena::kAlignment.
  void (*launch)(const Matmul&, const MatmulConfig&, std::byte* scratch, const Queue&) = nullptr;
};

/// Code bytes on their way into or out of a packed buffer.
struct Reorder {
  /// One matrix of one-byte elements.
  MutableView standard;
  uint8_t* packed = nullptr;
  CodeOrder order;
  int format = 0;
};

/// A pass over a weight's scales, to find its SafeType and its rows' normalizers.
struct RangeAnalysis {
  /// In the standard layout.
  Dequantize weight;
  /// One for each row, and then one int32 of scratch, which starts at zero.
  float* normalizers = nullptr;
};

struct Panel;
class ExpertOps;
class FusedOps;

/// Except for `quantize`, no function is given empty work.
class Backend {
 public:
  virtual ~Backend() = default;

  /// The environment variable that limits the features to those of a named architecture.
  [[nodiscard]] virtual const char* cap_variable() const = 0;
  /// A device gets the last one whose features it has, so none may follow one that includes it. The
  /// first runs on every usable device.
  [[nodiscard]] virtual std::span<const Architecture> architectures() const = 0;

  [[nodiscard]] virtual int device_count() const = 0;
  [[nodiscard]] virtual std::string device_name(int index) const = 0;
  /// Throws DeviceError for a device that is not usable.
  [[nodiscard]] virtual Features features(int index) const = 0;
  [[nodiscard]] virtual int processors(int index, const Executor* executor) const = 0;
  /// Fills in those properties of the target that only a GPU has.
  virtual void describe(int /*index*/, Target& /*target*/) const {}

  /// Between two views of one shape and element size.
  virtual void copy(const View& from, const MutableView& to, const Queue& queue) const = 0;
  /// Sets bytes to zero.
  virtual void clear(std::span<std::byte> bytes, const Queue& queue) const = 0;
  virtual void encode(const Encode& job, const Queue& queue) const = 0;
  [[nodiscard]] virtual int64_t quantize_scratch_bytes(const Quantize& job) const = 0;
  virtual void quantize(const Quantize& job, std::byte* scratch, const Queue& queue) const = 0;
  virtual void encode_panel(const Panel& job, const Queue& queue) const = 0;
  virtual void dequantize(const Dequantize& job, const Queue& queue) const = 0;
  /// Adds up each row of a matrix of INT8 codes, which may have no columns.
  virtual void sum_rows(const View& codes, int32_t* sums, const Queue& queue) const = 0;
  /// For each row of `x` that holds a NaN or an infinity, fills that row of `out` with NaN.
  virtual void propagate_nans(const View& x, const MutableView& out, const Queue& queue) const = 0;

  /// The orders that `pack` may give.
  [[nodiscard]] virtual std::span<const CodeOrder> packed_orders() const = 0;
  /// The index of the one to use, where null `activations` stands for floats. It is asked again
  /// once the safe type is known, and must then choose an order of the same size.
  [[nodiscard]] virtual int choose_order(const PackedLayout& weight, const Format* activations,
                                         SafeType safe_type) const = 0;
  /// Whether `pack` calls `analyze_range` for weights whose scales are inline, or are narrower than
  /// fp32 and vary along a row. That waits for its answer.
  [[nodiscard]] virtual bool analyzes_ranges() const { return false; }
  /// The narrowest type that `analyze_range` gives on this target.
  [[nodiscard]] virtual SafeType narrowest_type(const Target& /*target*/) const {
    return SafeType::unknown;
  }
  [[nodiscard]] virtual SafeType analyze_range(const RangeAnalysis& /*job*/,
                                               const Queue& /*queue*/) const {
    return SafeType::unknown;
  }
  /// The packed bytes start as zeros, except for a `packs_weight_to` order.
  virtual void pack_codes(const Reorder& job, const Queue& queue) const = 0;
  virtual void unpack_codes(const Reorder& job, const Queue& queue) const = 0;

  /// Whether the queue is recording a graph, during which nothing may `wait`.
  [[nodiscard]] virtual bool is_capturing(const Queue& queue) const = 0;
  virtual void wait(const Queue& queue) const = 0;

  /// For a product that `may_round_activations`: a format that it pays to quantize x to, or null.
  [[nodiscard]] virtual const Format* activation_format(const Matmul& /*product*/,
                                                        const Target& /*target*/) const {
    return nullptr;
  }
  /// In order of preference. The last accepts every product.
  [[nodiscard]] virtual std::span<const MatmulKernel* const> matmul_kernels() const = 0;
  [[nodiscard]] virtual const FusedOps& fused_ops() const = 0;
  [[nodiscard]] virtual const ExpertOps& expert_ops() const = 0;
};

}  // namespace tightbit
