#include "cuda/backend.h"

#include <array>
#include <vector>

#include "base/check.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "cuda/tensor_map.h"

namespace tightbit::cuda {
namespace {

constexpr std::array kTargetNames{"sm_80", "sm_90a"};

/// The copy engine tiles and swizzles plain rows by itself, so packing only aligns them.
constexpr std::array kOrders{CodeOrder{.row_multiple = kTensorMapAlignment}};

constexpr std::array kKernels{
    &kHopperPrefill8Bit, &kHopperDecode8Bit, &kMma8Bit,       &kHopperPrefill16Bit,
    &kHopperDecode16Bit, &kMma16Bit,         &kGenericMatmul,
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
  void read_floor(std::span<const uint8_t> bytes, std::span<uint32_t> checksums,
                  const Queue& queue) const override {
    cuda::read_floor(bytes, checksums, queue);
  }

  [[nodiscard]] std::span<const CodeOrder> packed_orders() const override { return kOrders; }
  [[nodiscard]] int choose_order(const Format& /*weight*/, const Shape& /*shape*/,
                                 const Format* /*activations*/) const override {
    return 0;
  }
  void pack_codes(const Reorder& job, const Queue& queue) const override {
    cuda::copy(job.standard, packed_rows(job), queue);
  }
  void unpack_codes(const Reorder& job, const Queue& queue) const override {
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
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace tightbit::cuda
