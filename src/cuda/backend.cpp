#include "cuda/backend.h"

#include <array>
#include <vector>

#include "base/check.h"
#include "cuda/kernels.h"
#include "cuda/matmul/pairings.h"
#include "cuda/producers.h"
#include "cuda/runtime.h"
#include "cuda/tensor_map.h"

namespace tightbit::cuda {
namespace {

constexpr std::array kTargetNames{"sm_80", "sm_90a"};

constexpr CodeOrder in_fragments(Fragments kind) {
  constexpr int kRunBytes = fragments::kUnitColumns / 2;
  return {fragments::kUnitRows, kRunBytes, kRunBytes, kind, kDepthBlock};
}

/// Indexed by Fragments, and then the one for GGUF. The copy engine tiles and swizzles plain rows
/// by itself, so for 8-bit codes packing only aligns them.
constexpr std::array kOrders{
    CodeOrder{.row_multiple = kTensorMapAlignment}, in_fragments(Fragments::e2m1_pairs),
    in_fragments(Fragments::uint4_pairs), in_fragments(Fragments::e2m1_quads), kUnitOrder};

Fragments choose_fragments(const PackedLayout& weight, const Format* activations, Span span) {
  const Block& block = weight.block;
  const int format = weight.format->id;
  const bool has_block_scales = block.columns != Block::kWhole && block.columns < weight.columns;
  if (code_bits(format) != 4 || block.rows != 1 || !has_block_scales) return Fragments::none;
  if (format == kFormatId<Int4>) {
    const bool suits = is_tuned_group(block.columns) && weight.scale_dtype != DType::float32;
    return suits ? Fragments::uint4_pairs : Fragments::none;
  }
  const bool meets_fp8 = activations != nullptr && activations->id == kFormatId<Fp8E4m3>;
  return meets_fp8 && span == Span::fp8 ? Fragments::e2m1_quads : Fragments::e2m1_pairs;
}

constexpr std::array kKernels{
    &kHopperPrefillDirect,     &kHopperDecodeDirect,     &kMmaDirect,      //
    &kHopperPrefillQuads,      &kHopperDecodeQuads,                        //
    &kHopperPrefillBytes,      &kHopperDecodeBytes,      &kMmaBytes,       //
    &kHopperPrefillPairs,      &kHopperDecodePairs,      &kMmaPairs,       //
    &kHopperPrefillScaledRows, &kHopperDecodeScaledRows, &kMmaScaledRows,  //
    &kBlockRowsMatmul,                                                     //
    &kHopperPrefillPlanes,     &kHopperDecodePlanes,     &kMmaPlanes,      //
    &kGenericMatmul,
};

struct Gpu {
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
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
      result.gpus.push_back({attribute(cudaDevAttrComputeCapabilityMajor),
                             attribute(cudaDevAttrComputeCapabilityMinor),
                             attribute(cudaDevAttrMultiProcessorCount)});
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
  [[nodiscard]] std::span<const char* const> target_names() const override { return kTargetNames; }

  [[nodiscard]] int device_count() const override {
    return static_cast<int>(inventory().gpus.size());
  }

  [[nodiscard]] std::string device_name(int index) const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "read a GPU's name");
    return properties.name;
  }

  [[nodiscard]] Target detect(int index, const Executor* /*executor*/) const override {
    check(inventory().status, "start CUDA 13, which needs NVIDIA driver 580 or later");
    if (index < 0 || index >= device_count()) {
      throw DeviceError(join("tightbit: there are ", device_count(), " GPUs, got cuda:", index));
    }
    const Gpu& gpu = inventory().gpus[index];
    if (gpu.major < 8) {
      throw DeviceError(join("tightbit: a GPU needs compute capability 8.0 or later, cuda:", index,
                             " has ", gpu.major, '.', gpu.minor));
    }
    // Later GPUs lack Hopper's matrix instruction, and run the sm_80 code from its PTX.
    return {gpu.major == 9 && gpu.minor == 0 ? kHopper : kSm80, gpu.multiprocessors};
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
  void dequantize(const Dequantize& job, const Queue& queue) const override {
    cuda::dequantize(job, queue);
  }
  void sum_rows(const View& codes, int32_t* sums, const Queue& queue) const override {
    cuda::sum_rows(codes, sums, queue);
  }
  void propagate_nans(const View& x, const MutableView& out, const Queue& queue) const override {
    cuda::propagate_nans(x, out, queue);
  }
  void read_floor(std::span<const uint8_t> bytes, std::span<uint32_t> checksums,
                  const Queue& queue) const override {
    cuda::read_floor(bytes, checksums, queue);
  }

  [[nodiscard]] std::span<const CodeOrder> packed_orders() const override { return kOrders; }
  [[nodiscard]] int choose_order(const PackedLayout& weight, const Format* activations,
                                 Span span) const override {
    if (weight.format->has_inline_scales) return kOrders.size() - 1;
    return static_cast<int>(choose_fragments(weight, activations, span));
  }
  [[nodiscard]] bool surveys() const override { return true; }
  [[nodiscard]] Span narrowest_span(const Target& target) const override {
    return target.level == kHopper ? Span::fp8 : Span::float16;
  }
  [[nodiscard]] Span survey(const Survey& job, const Queue& queue) const override {
    const Span span = cuda::survey(job, queue);
    return span == Span::fp8 ? narrowest_span(queue.target) : span;
  }
  void pack_codes(const Reorder& job, const Queue& queue) const override {
    if (job.order.planes != Planes::none) return pack_planes(job, queue);
    if (job.order.fragments != Fragments::none) return pack_fragments(job, queue);
    cuda::copy(job.standard, packed_rows(job), queue);
  }
  void unpack_codes(const Reorder& job, const Queue& queue) const override {
    if (job.order.planes != Planes::none) return unpack_planes(job, queue);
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

  [[nodiscard]] std::span<const MatmulKernel* const> matmul_kernels() const override {
    return kKernels;
  }
  [[nodiscard]] const Producers& producers() const override { return cuda::producers(); }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace tightbit::cuda
