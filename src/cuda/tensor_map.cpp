#include "cuda/tensor_map.h"

#include <array>

#include "base/check.h"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

/// Found through the runtime, so that nothing links the driver's library.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kDriverVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kDriverVersion,
                                         cudaEnableDefault, nullptr),
        "find cuTensorMapEncodeTiled");
  if (function == nullptr) throw DeviceError("tightbit: the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMapSwizzle swizzle_of(const Box& box) {
  if (!box.swizzled) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (box.row_bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return box.row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

CUtensorMap tensor_map(const ByteMatrix& matrix, const Box& box) {
  static const auto encode = find_encoder();
  const int element = box.swizzled ? 1 : kPlainBoxElement;
  const std::array<cuuint64_t, 2> extents{cuuint64_t(matrix.row_bytes / element),
                                          cuuint64_t(matrix.rows)};
  const auto stride = static_cast<cuuint64_t>(matrix.stride);
  const std::array<cuuint32_t, 2> box_extents{cuuint32_t(box.row_bytes / element),
                                              cuuint32_t(box.rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map,
                  box.swizzled ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT64,
                  extents.size(), const_cast<void*>(matrix.data), extents.data(), &stride,
                  box_extents.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(box),
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread has no context until the runtime gives it one: that of the matrix will do.
    cudaPointerAttributes where{};
    check(cudaPointerGetAttributes(&where, matrix.data), "find an operand's GPU");
    const DeviceScope scope(where.device);
    check(cudaSetDevice(where.device), "select the operands' GPU");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw DeviceError(join("tightbit: the driver refused (error ", static_cast<int>(status),
                           ") to map ", matrix.rows, " rows of ", matrix.row_bytes, " bytes, ",
                           matrix.stride, " apart"));
  }
  return map;
}

}  // namespace tightbit::cuda
