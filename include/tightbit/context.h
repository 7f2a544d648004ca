// What the caller lends to a call: a stream or threads, and scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tightbit/view.h"

namespace tightbit {

/// The threads that CPU kernels run on. Implement it to share a pool that you already have.
class Executor {
 public:
  using Task = void (*)(const void* state, int index);

  virtual ~Executor() = default;

  /// The most tasks that are worth running at once: one or more.
  [[nodiscard]] virtual int threads() const = 0;

  /// Calls `task(state, i)` once for each i below `count`, and returns when all have returned.
  /// Tasks never throw and never wait for each other, so any order will do.
  virtual void run(int count, Task task, const void* state) const = 0;
};

/// OpenMP's threads, or the calling thread alone in a build without OpenMP.
const Executor& default_executor();

struct Context {
  /// Uninitialised memory on the operands' device, at any alignment, and at least as large as the
  /// op's `*_workspace_bytes` says. It is free again once the call's work has finished.
  std::span<std::byte> workspace;
  /// The `cudaStream_t` for operands on a GPU.
  void* stream = nullptr;
  /// The threads for operands on the CPU.
  const Executor* executor = &default_executor();
  /// Whether a row of the result must have the same bits in every batch. Give the op's
  /// `*_workspace_bytes` the same value.
  bool batch_invariant = false;
};

struct DeviceInfo {
  Device device;
  std::string name;
  /// The instruction set in use, after TIGHTBIT_CPU_ISA or TIGHTBIT_CUDA_ARCH has capped it.
  std::string target;
};

/// The CPU, then each GPU that this build can use. Starts the CUDA driver, if there is one.
std::vector<DeviceInfo> devices();

/// Whether this build holds the GPU kernels.
bool built_with_cuda();

}  // namespace tightbit
