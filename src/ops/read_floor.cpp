#include "ops/dispatch.h"
#include "ops/validate.h"
#include "tightbit/detail/extras.h"

namespace tightbit {

void detail::read_floor(const View& bytes, const MutableView& checksums, const Context& context) {
  constexpr const char* kOp = "read_floor";
  constexpr int kAlignment = 16;
  const ops::Validator check(kOp, bytes.device);
  check.view("", "bytes", bytes, DType::uint8, {1, 1, bytes.shape.columns});
  check.view("", "checksums", checksums, DType::int32, {1, 1, kReadFloorParts});
  check.require(has_aligned_rows(bytes, kAlignment) && has_contiguous_rows(checksums),
                "the bytes must be contiguous and aligned to ", kAlignment, ", got strides ",
                bytes.strides, " at ", bytes.data);
  ops::backend_for(kOp, bytes.device.kind)
      .read_floor({static_cast<const uint8_t*>(bytes.data), std::size_t(bytes.shape.columns)},
                  {static_cast<uint32_t*>(checksums.data), kReadFloorParts},
                  ops::queue_for(kOp, bytes.device, context));
}

}  // namespace tightbit
