#include "cuda/matmul/sm90/tensor_map.h"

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

/// Axes go from the innermost out. All but the first have a stride, in bytes.
struct Axes {
  static constexpr std::size_t kMost = 4;

  cuuint32_t rank;
  std::array<cuuint64_t, kMost> extents;
  std::array<cuuint64_t, kMost - 1> strides;
  std::array<cuuint32_t, kMost> box;
};

CUtensorMap encode_map(const ByteMatrix& matrix, const Box& box, Axes axes) {
  if (matrix.stack.count > 0) {
    axes.extents[axes.rank] = matrix.stack.count;
    axes.strides[axes.rank - 1] = matrix.stack.stride;
    axes.box[axes.rank++] = 1;
  }
  static const auto encode = find_encoder();
  constexpr std::array<cuuint32_t, Axes::kMost> kSteps{1, 1, 1, 1};
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(
        &map, box.swizzled ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT64,
        axes.rank, const_cast<void*>(matrix.data), axes.extents.data(), axes.strides.data(),
        axes.box.data(), kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(box),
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

}  // namespace

CUtensorMap tensor_map(const ByteMatrix& matrix, const Box& box) {
  const int element = box.swizzled ? 1 : kPlainBoxElement;
  return encode_map(matrix, box,
                    {2,
                     {cuuint64_t(matrix.row_bytes / element), cuuint64_t(matrix.rows)},
                     {cuuint64_t(matrix.stride)},
                     {cuuint32_t(box.row_bytes / element), cuuint32_t(box.rows)}});
}

CUtensorMap line_map(const ByteMatrix& matrix, int line_bytes, const Box& box) {
  const auto line = static_cast<cuuint32_t>(line_bytes / kPlainBoxElement);
  return encode_map(matrix, {.swizzled = false},
                    {3,
                     {line, cuuint64_t(matrix.row_bytes / line_bytes), cuuint64_t(matrix.rows)},
                     {cuuint64_t(line_bytes), cuuint64_t(matrix.stride)},
                     {line, cuuint32_t(box.row_bytes / line_bytes), cuuint32_t(box.rows)}});
}

}  // namespace tightbit::cuda
