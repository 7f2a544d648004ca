// The CPU's back end. Each folder here defines its own members. They divide their work among
// threads, and what the vector kernels do not take goes to the reference.
#pragma once

#include "backend/backend.h"

namespace tightbit::cpu {

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] const char* cap_variable() const override { return "TIGHTBIT_CPU_ISA"; }
  [[nodiscard]] int device_count() const override { return 1; }
  [[nodiscard]] int processors(int /*index*/, const Executor* executor) const override {
    return executor->threads();
  }
  [[nodiscard]] bool is_capturing(const Queue& /*queue*/) const override { return false; }
  void wait(const Queue& /*queue*/) const override {}

  // isa/
  [[nodiscard]] std::span<const Architecture> architectures() const override;
  [[nodiscard]] std::string device_name(int index) const override;
  [[nodiscard]] Features features(int index) const override;

  // convert/
  void encode(const Encode& job, const Queue& queue) const override;
  [[nodiscard]] int64_t quantize_scratch_bytes(const Quantize& /*job*/) const override { return 0; }
  void quantize(const Quantize& job, std::byte* scratch, const Queue& queue) const override;
  void encode_panel(const Panel& job, const Queue& queue) const override;
  void dequantize(const Dequantize& job, const Queue& queue) const override;
  void propagate_nans(const View& x, const MutableView& out, const Queue& queue) const override;

  // pack/
  void copy(const View& from, const MutableView& to, const Queue& queue) const override;
  void clear(std::span<std::byte> bytes, const Queue& queue) const override;
  void sum_rows(const View& codes, int32_t* sums, const Queue& queue) const override;
  [[nodiscard]] std::span<const CodeOrder> packed_orders() const override;
  [[nodiscard]] int choose_order(const PackedLayout& weight, const Format* activations,
                                 SafeType safe_type) const override;
  void pack_codes(const Reorder& job, const Queue& queue) const override;
  void unpack_codes(const Reorder& job, const Queue& queue) const override;

  // matmul/, fused/ and experts/
  [[nodiscard]] std::span<const MatmulKernel* const> matmul_kernels() const override;
  [[nodiscard]] const FusedOps& fused_ops() const override;
  [[nodiscard]] const ExpertOps& expert_ops() const override;
};

inline const CpuBackend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace tightbit::cpu
