#include "bench/read_floor.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "ops/dispatch.h"
#include "ops/validate.h"
#include "tightbit/detail/extras.h"

namespace tightbit {
namespace {

/// A floor belongs to the machine, so it ignores the cap on instruction sets.
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
uint32_t checksum(const uint8_t* bytes, int64_t begin_word, int64_t end_word) {
  uint32_t sum = 0;
  for (int64_t index = begin_word; index < end_word; ++index) {
    uint32_t word = 0;
    std::memcpy(&word, bytes + index * sizeof(word), sizeof(word));
    sum ^= word;
  }
  return sum;
}

void read_on_cpu(std::span<const uint8_t> bytes, std::span<uint32_t> checksums,
                 const Executor& executor) {
  constexpr int64_t kWordBytes = sizeof(uint32_t);
  constexpr int64_t kLineWords = 16;
  const int64_t parts = std::ssize(checksums);
  const int64_t words = std::ssize(bytes) / kWordBytes;
  const int64_t part_words = round_up(ceil_div(words, parts), kLineWords);
  std::ranges::fill(checksums, 0);
  parallel_for(executor, parts, part_words, [&](int64_t begin, int64_t end) {
    checksums[begin] = checksum(bytes.data(), begin * part_words, min_of(end * part_words, words));
  });
  for (int64_t index = words * kWordBytes; index < std::ssize(bytes); ++index) {
    checksums[0] ^= uint32_t{bytes[index]} << (index % kWordBytes * 8);
  }
}

}  // namespace

void detail::read_floor(const View& bytes, const MutableView& checksums, const Context& context) {
  constexpr const char* kOp = "read_floor";
  constexpr int kAlignment = 16;
  const ops::Validator check(kOp, bytes.device);
  check.view("", "bytes", bytes, DType::uint8, {1, 1, bytes.shape.columns});
  check.view("", "checksums", checksums, DType::int32, {1, 1, kReadFloorParts});
  check.require(has_aligned_rows(bytes, kAlignment) && has_contiguous_rows(checksums),
                "the bytes must be contiguous and aligned to ", kAlignment, ", got strides ",
                bytes.strides, " at ", bytes.data);
  const Queue queue = ops::queue_for(kOp, bytes.device, context);
  const std::span row(static_cast<const uint8_t*>(bytes.data), bytes.shape.columns);
  const std::span parts(static_cast<uint32_t*>(checksums.data), kReadFloorParts);
#ifdef TIGHTBIT_WITH_CUDA
  if (bytes.device.kind == Device::Kind::cuda) return cuda::read_floor(row, parts, queue);
#endif
  read_on_cpu(row, parts, *queue.executor);
}

}  // namespace tightbit
