// Scheme::w16a16: rows of 16-bit floats, which need only be loaded.
#pragma once

#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/weights/stage.h"

namespace tightbit::cuda {

/// For stages of one fragment.
class W16A16Decoder {
 public:
  struct Variant {};

  W16A16Decoder() = default;
  TB_DEVICE W16A16Decoder(const Matmul& /*product*/, const WarpPlace& place)
      : rows_(place.row * kRowBytes) {}

  template <class Visitor>
  TB_DEVICE static void visit(const Visitor& visitor) {
    visitor(Variant{});
  }

  TB_DEVICE static SharedAddress load(Variant /*variant*/, SharedAddress stage, int /*part*/) {
    return stage;
  }

  TB_DEVICE void decode(Variant /*variant*/, SharedAddress stage, int /*next_fragment*/,
                        uint32_t (&a)[kSteps][4]) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::ldmatrix(a[step],
                    stage + rows_ + swizzled(lane_index() % 16, 2 * step + lane_index() / 16));
  }

  template <int Count>
  TB_DEVICE static void restore(float (& /*acc*/)[Count]) {}

 private:
  int rows_;
};

}  // namespace tightbit::cuda
