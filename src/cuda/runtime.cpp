#include "cuda/runtime.h"

#include <array>
#include <limits>

#include "base/check.h"

namespace tightbit::cuda {
namespace {

uint64_t bit_of(int device) {
  return device < std::numeric_limits<uint64_t>::digits ? uint64_t{1} << device : 0;
}

void allow_all_shared_memory(const void* kernel, const cudaFuncAttributes& attributes, int device) {
  int limit = 0;
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "read the GPU's shared memory size");
  limit -= static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "raise a kernel's shared memory limit");
  // Left to itself the driver sizes the carve-out for one kernel, and the next cannot join it.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "set a kernel's shared memory carve-out");
}

/// Returns whether the kernel's code on that device has PDL.
bool prepare(const void* kernel, KernelState& state, const Grid& grid, int device) {
  const uint64_t bit = bit_of(device);
  const auto has = [&](const std::atomic<uint64_t>& bits) {
    return (bits.load(std::memory_order_acquire) & bit) != 0;
  };
  if (has(grid.shared_bytes > 0 ? state.has_all_shared_memory : state.is_known))
    return has(state.has_pdl);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "read a kernel's attributes");
  const bool has_pdl = attributes.ptxVersion >= 90;
  if (has_pdl) state.has_pdl |= bit;
  state.is_known |= bit;
  if (grid.shared_bytes > 0) {
    allow_all_shared_memory(kernel, attributes, device);
    state.has_all_shared_memory |= bit;
  }
  return has_pdl;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not fail the next call too.
  throw DeviceError(join("tightbit: could not ", action, ": ", cudaGetErrorString(status), " (",
                         cudaGetErrorName(status), ')'));
}

DeviceScope::DeviceScope(int index) : index_(index) {
  check(cudaGetDevice(&previous_), "find the current GPU");
  if (previous_ != index_) check(cudaSetDevice(index_), "select the operands' GPU");
}

DeviceScope::~DeviceScope() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

void launch_kernel(const void* kernel, KernelState& state, const Grid& grid, const void* params,
                   const Queue& queue) {
  if (grid.blocks > kMaxBlocks) {
    throw DeviceError(join("tightbit: ", grid.blocks, " thread blocks are more than a grid holds"));
  }
  const DeviceScope scope(queue.device.index);
  const bool has_pdl = prepare(kernel, state, grid, queue.device.index);

  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  // A short kernel must not keep the product after it off its SMs, or that one's CTAs would crowd
  // the others. A long one has more use for L1.
  if (grid.shared_bytes == 0 && grid.blocks <= 2 * int64_t{queue.target.processors}) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  if (grid.uses_pdl && has_pdl && queue.target.features.has(Feature::pdl)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(queue.stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  std::array arguments{const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments.data()), "launch a kernel");
}

}  // namespace tightbit::cuda
