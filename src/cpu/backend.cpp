#include "cpu/backend.h"

#include <algorithm>
#include <array>

#include "cpu/convert/convert.h"
#include "cpu/fused/fused.h"
#include "cpu/isa/targets.h"
#include "cpu/matmul/table.h"
#include "cpu/pack/gguf_panels.h"
#include "cpu/pack/pack.h"

namespace tightbit::cpu {
namespace {

/// The second is for weights with a scale for each row: those of a group's channels lie together.
/// The third is for GGUF's blocks.
constexpr std::array kOrders{kPackedOrder,
                             [] {
                               CodeOrder order = kPackedOrder;
                               order.grouped_columns = 1;
                               return order;
                             }(),
                             kGgufPanelOrder};
static_assert(kTableGroup == kGroupChannels);

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] const char* cap_variable() const override { return "TIGHTBIT_CPU_ISA"; }
  [[nodiscard]] std::span<const Architecture> architectures() const override {
    return cpu::architectures();
  }

  [[nodiscard]] int device_count() const override { return 1; }
  [[nodiscard]] std::string device_name(int /*index*/) const override { return processor_name(); }
  [[nodiscard]] Features features(int /*index*/) const override { return processor_features(); }
  [[nodiscard]] int processors(int /*index*/, const Executor* executor) const override {
    return executor->threads();
  }

  void copy(const View& from, const MutableView& to, const Queue& queue) const override {
    cpu::copy(from, to, queue);
  }
  void clear(std::span<std::byte> bytes, const Queue& /*queue*/) const override {
    std::ranges::fill(bytes, std::byte{});
  }
  void encode(const Encode& job, const Queue& queue) const override { cpu::encode(job, queue); }
  [[nodiscard]] int64_t quantize_scratch_bytes(const Quantize& /*job*/) const override { return 0; }
  void quantize(const Quantize& job, std::byte* /*scratch*/, const Queue& queue) const override {
    cpu::quantize(job, queue);
  }
  void dequantize(const Dequantize& job, const Queue& queue) const override {
    cpu::dequantize(job, queue);
  }
  void sum_rows(const View& codes, int32_t* sums, const Queue& queue) const override {
    cpu::sum_rows(codes, sums, queue);
  }
  void propagate_nans(const View& x, const MutableView& out, const Queue& queue) const override {
    cpu::propagate_nans(x, out, queue);
  }

  [[nodiscard]] std::span<const CodeOrder> packed_orders() const override { return kOrders; }
  [[nodiscard]] int choose_order(const PackedLayout& weight, const Format* /*activations*/,
                                 SafeType /*safe_type*/) const override {
    if (weight.format->has_inline_scales) return 2;
    return weight.block.rows == 1 ? 1 : 0;
  }
  void pack_codes(const Reorder& job, const Queue& queue) const override {
    cpu::pack_codes(job, queue);
  }
  void unpack_codes(const Reorder& job, const Queue& queue) const override {
    cpu::unpack_codes(job, queue);
  }

  [[nodiscard]] bool is_capturing(const Queue& /*queue*/) const override { return false; }
  void wait(const Queue& /*queue*/) const override {}

  [[nodiscard]] std::span<const MatmulKernel* const> matmul_kernels() const override {
    return cpu::matmul_kernels();
  }
  [[nodiscard]] const FusedOps& fused_ops() const override { return cpu::fused_ops(); }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace tightbit::cpu
