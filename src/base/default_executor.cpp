// Alone in its file, so that a program which brings its own executor does not link OpenMP.
#include "tightbit/context.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace tightbit {
namespace {

class DefaultExecutor final : public Executor {
 public:
  [[nodiscard]] int threads() const override {
#ifdef _OPENMP
    return omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
#else
    return 1;
#endif
  }

  void run(int count, Task task, const void* state) const override {
#ifdef _OPENMP
#pragma omp parallel for schedule(static)
#endif
    for (int index = 0; index < count; ++index) task(state, index);
  }
};

}  // namespace

const Executor& default_executor() {
  static const DefaultExecutor executor;
  return executor;
}

}  // namespace tightbit
