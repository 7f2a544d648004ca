#include "cuda/backend.h"

#include <array>
#include <vector>

#include "base/check.h"
#include "cuda/convert/encode_panel.h"
#include "cuda/experts/experts.h"
#include "cuda/fused/fused.h"
#include "cuda/kernels.h"
#include "cuda/matmul/common/scheme.h"
#include "cuda/matmul/sm90/tensor_map.h"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

/// A GPU gets the last whose features it has, so a row with fewer goes earlier. sources.cmake
/// compiles for each, and a GPU that is newer than all of them runs PTX.
constexpr std::array kArchitectures{
    Architecture{"sm_80", {{}, kSm80SharedBytes}},
    Architecture{"sm_89", {{Feature::fp8_mma}, kSm80SharedBytes}},
    Architecture{"sm_100", {{Feature::pdl}, kSm80SharedBytes}},
    Architecture{"sm_120", {{Feature::fp8_mma, Feature::pdl}, kSm80SharedBytes}},
    Architecture{
        "sm_90a",
        {{Feature::fp8_mma, Feature::wgmma, Feature::tma, Feature::pdl}, kSm90SharedBytes}},
};

constexpr CodeOrder in_fragments(Fragments kind) {
  constexpr int kRunBytes = fragments::kTileColumns / 2;
  return {fragments::kTileRows, kRunBytes, kRunBytes, kind, kTileK};
}

/// A K tile of a row that straddles two lines wastes bandwidth.
constexpr int kCacheLineBytes = 128;

/// Indexed by Fragments, and then the two below. TMA tiles and swizzles plain rows by itself, so
/// for 8-bit codes packing only aligns them.
constexpr std::array kOrders{CodeOrder{.row_multiple = kTensorMapAlignment},
                             in_fragments(Fragments::w4a16_e2m1),
                             in_fragments(Fragments::w4a16_uint4),
                             in_fragments(Fragments::w4a16_nf4),
                             in_fragments(Fragments::w4a8_e2m1),
                             kGgufTileOrder,
                             CodeOrder{.row_multiple = kCacheLineBytes}};
constexpr int kGgufOrder = kOrders.size() - 2;
constexpr int kWholeLinesOrder = kOrders.size() - 1;

bool has_room_for_lines(const PackedLayout& weight) {
  constexpr int kBytesPerPadding = 16;
  const int64_t padding = round_up(weight.columns, kCacheLineBytes) - weight.columns;
  return code_bits(weight.format->id) == 8 && padding > 0 &&
         kBytesPerPadding * padding <= weight.columns;
}

Fragments choose_fragments(const PackedLayout& weight, const Format* activations,
                           SafeType safe_type) {
  const Block& block = weight.block;
  const int format = weight.format->id;
  const bool has_block_scales = block.columns != Block::kWhole && block.columns < weight.columns;
  if (!is_among(format, W4A16Formats{}) || block.rows != 1 || !has_block_scales)
    return Fragments::none;
  if (format == kFormatId<Int4>) {
    const bool suits = is_tuned_group(block.columns) && weight.scale_dtype != DType::float32;
    return suits ? Fragments::w4a16_uint4 : Fragments::none;
  }
  if (format == kFormatId<Nf4>) {
    // A stage has no room for the scales of narrower blocks.
    const bool suits = is_tuned_group(block.columns) && block.columns >= kFragmentK;
    return suits ? Fragments::w4a16_nf4 : Fragments::none;
  }
  const bool meets_fp8 = activations != nullptr && activations->id == kFormatId<Fp8E4m3>;
  return meets_fp8 && safe_type == SafeType::fp8 ? Fragments::w4a8_e2m1 : Fragments::w4a16_e2m1;
}

/// A product gets the first that it can use.
std::vector<const MatmulKernel*> list_kernels() {
  std::vector kernels{
      &kHopperDecodeOutliers, &kHopperPrefillOutliers, &kMmaOutliers,            //
      &kHopperPrefillW8A8,    &kHopperDecodeW8A8,      &kMmaW8A8,     &kMmaFp8,  //
      &kHopperPrefillW4A8,    &kHopperDecodeW4A8,                                //
      &kHopperPrefillW4A4,    &kHopperDecodeW4A4,                                //
      &kHopperPrefillW8A16,   &kHopperDecodeW8A16,     &kMmaW8A16,               //
      &kHopperPrefillW4A16,   &kHopperDecodeW4A16,     &kMmaW4A16,               //
      &kHopperPrefillWNA16,   &kHopperDecodeWNA16,     &kMmaWNA16,               //
      &kHopperPrefillGguf,    &kHopperDecodeGguf,      &kMmaGguf,
  };
  for (const MatmulKernel& kernel : float32_kernels()) kernels.push_back(&kernel);
  kernels.insert(kernels.end(), {&kMmaBlockScaled, &kGgufRowsMatmul, &kHopperExpanded, &kGemvMatmul,
                                 &kGenericMatmul});
  return kernels;
}

struct Gpu {
  int major = 0;
  int minor = 0;
  int sms = 0;
  int shared_bytes = 0;
  int memory_kilohertz = 0;
  int memory_bus_bits = 0;

  [[nodiscard]] int capability() const { return 10 * major + minor; }
};

struct Inventory {
  cudaError_t status = cudaSuccess;
  std::vector<Gpu> gpus;
};

const Inventory& inventory() {
  static const Inventory found = [] {
    int count = 0;
    Inventory result{cudaGetDeviceCount(&count)};
    for (int index = 0; result.status == cudaSuccess && index < count; ++index) {
      const auto attribute = [&](cudaDeviceAttr which) {
        int value = 0;
        check(cudaDeviceGetAttribute(&value, which, index), "read a GPU's properties");
        return value;
      };
      result.gpus.push_back(
          {attribute(cudaDevAttrComputeCapabilityMajor),
           attribute(cudaDevAttrComputeCapabilityMinor), attribute(cudaDevAttrMultiProcessorCount),
           attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
           attribute(cudaDevAttrMemoryClockRate), attribute(cudaDevAttrGlobalMemoryBusWidth)});
    }
    return result;
  }();
  return found;
}

/// The packed rows, with their padding.
MutableView packed_rows(const Reorder& job) {
  const auto& [batch, rows, bytes] = job.standard.shape;
  return MutableView::matrix(job.packed, job.standard.dtype, rows, job.order.panel_stride(bytes),
                             job.standard.device);
}

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] const char* cap_variable() const override { return "TIGHTBIT_CUDA_ARCH"; }
  [[nodiscard]] std::span<const Architecture> architectures() const override {
    return kArchitectures;
  }

  [[nodiscard]] int device_count() const override {
    return static_cast<int>(inventory().gpus.size());
  }

  [[nodiscard]] std::string device_name(int index) const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "read a GPU's name");
    return properties.name;
  }

  [[nodiscard]] Features features(int index) const override {
    check(inventory().status, "start CUDA 13, which needs NVIDIA driver 580 or later");
    if (index < 0 || index >= device_count()) {
      throw DeviceError(join("tightbit: there are ", device_count(), " GPUs, got cuda:", index));
    }
    const Gpu& gpu = inventory().gpus[index];
    if (gpu.major < 8) {
      throw DeviceError(join("tightbit: a GPU needs compute capability 8.0 or later, cuda:", index,
                             " has ", gpu.major, '.', gpu.minor));
    }
    return features_of({gpu.capability(), gpu.shared_bytes});
  }
  [[nodiscard]] int processors(int index, const Executor* /*executor*/) const override {
    return inventory().gpus[index].sms;
  }
  void describe(int index, Target& target) const override {
    const Gpu& gpu = inventory().gpus[index];
    // Two transfers to a clock.
    target.bandwidth = 2e-3F * static_cast<float>(gpu.memory_kilohertz) *
                       static_cast<float>(gpu.memory_bus_bits) / 8;
    target.capability = gpu.capability();
    target.shared_bytes = gpu.shared_bytes;
  }

  void copy(const View& from, const MutableView& to, const Queue& queue) const override {
    cuda::copy(from, to, queue);
  }
  void clear(std::span<std::byte> bytes, const Queue& queue) const override {
    const DeviceScope scope(queue.device.index);
    check(cudaMemsetAsync(bytes.data(), 0, bytes.size(), static_cast<cudaStream_t>(queue.stream)),
          "clear a buffer");
  }
  void encode(const Encode& job, const Queue& queue) const override { cuda::encode(job, queue); }
  [[nodiscard]] int64_t quantize_scratch_bytes(const Quantize& job) const override {
    return cuda::quantize_scratch_bytes(job);
  }
  void quantize(const Quantize& job, std::byte* scratch, const Queue& queue) const override {
    cuda::quantize(job, scratch, queue);
  }
  void encode_panel(const Panel& job, const Queue& queue) const override {
    cuda::encode_panel(job, queue);
  }
  void dequantize(const Dequantize& job, const Queue& queue) const override {
    cuda::dequantize(job, queue);
  }
  void sum_rows(const View& codes, int32_t* sums, const Queue& queue) const override {
    cuda::sum_rows(codes, sums, queue);
  }
  void propagate_nans(const View& x, const MutableView& out, const Queue& queue) const override {
    cuda::propagate_nans(x, out, queue);
  }

  [[nodiscard]] std::span<const CodeOrder> packed_orders() const override { return kOrders; }
  [[nodiscard]] int choose_order(const PackedLayout& weight, const Format* activations,
                                 SafeType safe_type) const override {
    if (weight.format->has_inline_scales) return kGgufOrder;
    if (has_room_for_lines(weight)) return kWholeLinesOrder;
    return static_cast<int>(choose_fragments(weight, activations, safe_type));
  }
  [[nodiscard]] bool analyzes_ranges() const override { return true; }
  [[nodiscard]] SafeType narrowest_type(const Target& target) const override {
    // Only W4A8 has a use for E4M3, and a weight that is packed for it suits no other scheme.
    return target.features.include(kHopperDecodeW4A8.needs) ? SafeType::fp8 : SafeType::float16;
  }
  [[nodiscard]] SafeType analyze_range(const RangeAnalysis& job,
                                       const Queue& queue) const override {
    const SafeType safe_type = cuda::analyze_range(job, queue);
    return safe_type == SafeType::fp8 ? narrowest_type(queue.target) : safe_type;
  }
  void pack_codes(const Reorder& job, const Queue& queue) const override {
    if (job.order.gguf_order != GgufOrder::none) return pack_gguf(job, queue);
    if (job.order.fragments != Fragments::none) return pack_fragments(job, queue);
    cuda::copy(job.standard, packed_rows(job), queue);
  }
  void unpack_codes(const Reorder& job, const Queue& queue) const override {
    if (job.order.gguf_order != GgufOrder::none) return unpack_gguf(job, queue);
    if (job.order.fragments != Fragments::none) return unpack_fragments(job, queue);
    cuda::copy(packed_rows(job), job.standard, queue);
  }

  [[nodiscard]] bool is_capturing(const Queue& queue) const override {
    const DeviceScope scope(queue.device.index);
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(static_cast<cudaStream_t>(queue.stream), &status),
          "ask whether the stream is capturing");
    return status != cudaStreamCaptureStatusNone;
  }
  void wait(const Queue& queue) const override {
    const DeviceScope scope(queue.device.index);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(queue.stream)), "wait for the stream");
  }

  [[nodiscard]] const Format* activation_format(const Matmul& product,
                                                const Target& target) const override {
    const bool has_kernels = target.features.has(Feature::fp8_mma);
    return has_kernels && fp8_activations_pay(product, target) ? &formats()[kFormatId<Fp8E4m3>]
                                                               : nullptr;
  }
  [[nodiscard]] std::span<const MatmulKernel* const> matmul_kernels() const override {
    static const std::vector kernels = list_kernels();
    return kernels;
  }
  [[nodiscard]] const FusedOps& fused_ops() const override { return cuda::fused_ops(); }
  [[nodiscard]] const ExpertOps& expert_ops() const override { return cuda::expert_ops(); }
};

}  // namespace

Features features_of(const Generation& gpu) {
  const int capability = gpu.capability;
  Features found({}, gpu.shared_bytes);
  // The GPUs with `tcgen05` only emulate the FP8 `mma.sync`.
  found.add(Feature::fp8_mma, capability == 89 || capability == 90 || capability >= 120);
  found.add(Feature::wgmma, capability == 90);
  found.add(Feature::tma, capability >= 90);
  found.add(Feature::pdl, capability >= 90);
  return found;
}

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace tightbit::cuda
