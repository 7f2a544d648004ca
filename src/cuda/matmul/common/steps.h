// Kernels that prepare an operand in the workspace, and then call another.
#pragma once

#include "cuda/runtime.h"

namespace tightbit::cuda {

/// One function lays out such a kernel's scratch and runs its steps. To size the scratch it is
/// given Steps that run nothing.
class Steps {
 public:
  explicit Steps(const Target& target) : queue_{.target = target} {}
  Steps(std::byte* scratch, const Queue& queue)
      : arena_(std::span(scratch, 1)), queue_(queue), runs_(true) {}

  [[nodiscard]] bool runs() const { return runs_; }
  [[nodiscard]] const Queue& queue() const { return queue_; }
  [[nodiscard]] int64_t scratch_bytes() const { return static_cast<int64_t>(most_bytes_); }

  template <class T>
  T* take(int64_t count) {
    T* piece = arena_.take<T>(count);
    most_bytes_ = max_of(most_bytes_, arena_.required_bytes());
    return piece;
  }

  template <auto Kernel, class Params>
  void launch(const Grid& grid, const Params& params) const {
    if (runs_) cuda::launch<Kernel>(grid, params, queue_);
  }

  /// Its scratch is free again afterwards.
  void multiply(const MatmulKernel& kernel, const Matmul& product, const MatmulConfig& config) {
    const Arena before = arena_;
    auto* scratch = take<std::byte>(
        kernel.scratch_bytes == nullptr ? 0 : kernel.scratch_bytes(product, config, queue_.target));
    if (runs_) kernel.launch(product, config, scratch, queue_);
    arena_ = before;
  }

 private:
  Arena arena_;
  std::size_t most_bytes_ = 0;
  Queue queue_;
  bool runs_ = false;
};

/// `kernel`, with the `scratch_bytes` and the `launch` that follow from `Run`.
template <void (*Run)(const Matmul&, const MatmulConfig&, Steps&)>
constexpr MatmulKernel in_steps(MatmulKernel kernel) {
  kernel.scratch_bytes = [](const Matmul& product, const MatmulConfig& config,
                            const Target& target) {
    Steps steps(target);
    Run(product, config, steps);
    return steps.scratch_bytes();
  };
  kernel.launch = [](const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                     const Queue& queue) {
    Steps steps(scratch, queue);
    Run(product, config, steps);
  };
  return kernel;
}

}  // namespace tightbit::cuda
