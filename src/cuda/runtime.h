// The host's side of a launch.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <limits>

#include "backend/backend.h"

namespace tightbit::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

/// The shared memory that a CTA may use in each architecture's kernels.
inline constexpr int kSm80SharedBytes = 99 * 1024;
inline constexpr int kSm90SharedBytes = 227 * 1024;

/// Throws DeviceError unless `status` is success.
void check(cudaError_t status, const char* action);

/// Makes a device current for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = 0;
  int index_;
};

inline constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();

struct Grid {
  int64_t blocks = 1;
  dim3 threads;
  int shared_bytes = 0;
  int cluster = 1;
  /// Where the target has PDL, whether the kernel may start before the one ahead of it has ended.
  /// It must then call `wait_for_primary_grid`.
  bool uses_pdl = true;
};

/// What is known of one kernel, with a bit for each device.
struct KernelState {
  std::atomic<uint64_t> is_known{0};
  std::atomic<uint64_t> has_all_shared_memory{0};
  /// Whether its code there can wait for a primary grid. That made from sm_80's PTX cannot.
  std::atomic<uint64_t> has_pdl{0};
};

void launch_kernel(const void* kernel, KernelState& state, const Grid& grid, const void* params,
                   const Queue& queue);

template <auto Kernel, class Params>
void launch(const Grid& grid, const Params& params, const Queue& queue) {
  static KernelState state;
  void (*const kernel)(Params) = Kernel;
  launch_kernel(reinterpret_cast<const void*>(kernel), state, grid, &params, queue);
}

/// For work that may need more blocks than a grid holds. Each launch is told its `first_block`.
template <auto Kernel, class Params>
void launch_in_pieces(Grid grid, Params params, const Queue& queue) {
  const int64_t blocks = grid.blocks;
  for (params.first_block = 0; params.first_block < blocks; params.first_block += kMaxBlocks) {
    grid.blocks = min_of(blocks - params.first_block, kMaxBlocks);
    launch<Kernel>(grid, params, queue);
  }
}

}  // namespace tightbit::cuda
