#include "support.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>
#include <vector>

#include "formats/registry.h"

namespace tightbit::testing {
namespace {

bool is_poison(std::byte byte) { return byte == Memory::kPoison; }

Strides strides_for(const Shape& shape, Spacing spacing) {
  if (spacing == Spacing::dense) return row_major(shape);
  if (spacing == Spacing::transposed) return {shape.rows * shape.columns, 1, shape.rows};
  return row_major({shape.batch, shape.rows, shape.columns + 3});
}

/// From the first element to the end of the last.
std::size_t extent_bytes(const MutableView& view) {
  const auto& [batch, rows, columns] = view.shape;
  if (view.shape.count() == 0) return 0;
  const int64_t last = (batch - 1) * view.strides.batch + (rows - 1) * view.strides.row +
                       (columns - 1) * view.strides.column;
  return (last + 1) * size_of(view.dtype);
}

/// Any codes and sub-scales, under floats that keep the values near one.
template <class F>
void randomize_blocks(const Matrix& data, Random& random) {
  constexpr double kUnit = 1.0 / (1 << F::SubScale::kBits);
  for (int64_t i = 0; i < data.size(); ++i) data.set_bits(i, random.below(256));
  for (int64_t block = 0; block < data.size(); block += F::kBytes) {
    const auto set = [&](const gguf::Field& field, double value) {
      const uint32_t bits = nearest(DType::float16, value);
      data.set_bits(block + field.low.byte, bits & 0xFF);
      data.set_bits(block + field.high.byte, bits >> 8);
    };
    set(F::scale(), random.normal() * kUnit / F::Code::kMax);
    if (gguf::kHasOffset<F>) set(F::min(), random.normal() * kUnit);
  }
}

}  // namespace

Memory::Memory(std::size_t bytes, std::size_t alignment) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t usable = (bytes / page + 2) * page;
  void* start =
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {static_cast<std::byte*>(start), [=](std::byte* p) { munmap(p, usable + page); }};
  mprotect(mapping_.get() + usable, page, PROT_NONE);
  usable_ = {mapping_.get(), usable};
  std::ranges::fill(usable_, kPoison);
  bytes_ = usable_.subspan((usable - bytes) / alignment * alignment, bytes);
}

bool Memory::margins_are_intact() const {
  return std::all_of(usable_.data(), bytes_.data(), is_poison) &&
         std::all_of(bytes_.data() + bytes_.size(), usable_.data() + usable_.size(), is_poison);
}

Matrix::Matrix(DType dtype, const Shape& shape, Spacing spacing)
    : view_{nullptr, dtype, shape, strides_for(shape, spacing)}, memory_(extent_bytes(view_)) {
  view_.data = memory_.bytes().data();
}

std::byte* Matrix::address(int64_t index) const {
  const int64_t row = index / view_.shape.columns;
  const int64_t offset = row / view_.shape.rows * view_.strides.batch +
                         row % view_.shape.rows * view_.strides.row +
                         index % view_.shape.columns * view_.strides.column;
  return memory_.bytes().data() + offset * size_of(view_.dtype);
}

uint32_t Matrix::bits(int64_t index) const {
  uint32_t bits = 0;
  std::memcpy(&bits, address(index), size_of(view_.dtype));
  return bits;
}

void Matrix::set_bits(int64_t index, uint32_t bits) const {
  std::memcpy(address(index), &bits, size_of(view_.dtype));
}

void Matrix::fill(const std::function<double()>& next) const {
  for (int64_t i = 0; i < size(); ++i) set(i, next());
}

bool Matrix::gaps_are_intact() const {
  const int64_t columns = view_.shape.columns;
  for (int64_t row = columns; view_.strides.row > columns && row < size(); row += columns) {
    if (!std::all_of(address(row - 1) + size_of(view_.dtype), address(row), is_poison))
      return false;
  }
  return memory_.margins_are_intact();
}

::testing::AssertionResult same(const Matrix& actual, const Matrix& expected) {
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (actual.bits(i) == expected.bits(i)) continue;
    if (std::isnan(actual.value(i)) && std::isnan(expected.value(i))) continue;
    return ::testing::AssertionFailure()
           << name_of(actual.view().dtype) << " element " << i << " is " << actual.value(i)
           << ", not " << expected.value(i);
  }
  if (!actual.gaps_are_intact()) return ::testing::AssertionFailure() << "a gap was written to";
  return ::testing::AssertionSuccess();
}

Shape fitted(const Format& format, Shape shape) {
  shape.columns += (format.block_size - shape.columns % format.block_size) % format.block_size;
  return shape;
}

Quantized::Quantized(const Format& format, const Shape& shape, const Block& block,
                     bool has_zero_points, Spacing spacing, bool has_other_scale_dtype)
    : shape(shape),
      format(&format),
      block(format.has_fixed_block ? format.default_block : block),
      data(format.data_dtype, data_shape(format, shape), spacing),
      scale(has_other_scale_dtype ? format.other_scale_dtype.value_or(format.scale_dtype)
                                  : format.scale_dtype,
            format.has_inline_scales ? Shape{1, 0, 0} : scale_shape(this->block, shape), spacing) {
  if (has_zero_points && format.zero_point_dtype) {
    zero_point.emplace(*format.zero_point_dtype, scale.view().shape, spacing);
  }
  if (format.has_global_scale) global_scale.emplace(DType::float32, Shape{1, 1, 1});
}

void Quantized::randomize(Random& random) const {
  if (format->has_inline_scales) {
    return visit_gguf(format->id, [&]<class F>(F) { randomize_blocks<F>(data, random); });
  }
  for (int64_t i = 0; i < data.size(); ++i) {
    auto code = static_cast<uint32_t>(random.below(256));
    data.set_bits(i, std::isfinite(value_of(format->data_dtype, code)) ? code : 0);
  }
  const double unit = 1 / largest_of(*format);
  for (int64_t i = 0; i < scale.size(); ++i) set_scale(i, random.normal() * unit);
  if (zero_point) {
    zero_point->fill([&] {
      return static_cast<double>(has_nibbles(*format) ? random.below(16) : random.below(256) - 128);
    });
  }
  if (global_scale) global_scale->fill([&] { return random.normal(); });
}

uint32_t Quantized::code(int64_t index) const {
  return has_nibbles(*format) ? data.bits(index / 2) >> (index % 2 * 4) & 15 : data.bits(index);
}

void Quantized::set_code(int64_t index, uint32_t code) const {
  if (!has_nibbles(*format)) return data.set_bits(index, code);
  data.set_bits(index / 2, data.bits(index / 2) ^ (code ^ this->code(index)) << (index % 2 * 4));
}

double Quantized::scale_of(int64_t block) const {
  return value_of_scale(*format, scale.view().dtype, scale.bits(block));
}

void Quantized::set_scale(int64_t block, double value) const {
  scale.set_bits(block, nearest_scale(*format, scale.view().dtype, value));
}

double Quantized::zero_point_of(int64_t block) const {
  return zero_point ? zero_point->value(block) - (has_nibbles(*format) ? 8 : 0) : 0;
}

MutableQuantizedView Quantized::view() const {
  MutableQuantizedView view{format, block, data.view(), scale.view()};
  if (zero_point) view.zero_point = zero_point->view();
  if (global_scale) view.global_scale = global_scale->view();
  return view;
}

int64_t Quantized::block_of(int64_t index) const {
  if (block == Block::tensor()) return 0;
  const Shape blocks = scale_shape(block, shape);
  const auto along = [](int64_t at, int64_t size) { return size == Block::kWhole ? 0 : at / size; };
  const int64_t row = index / shape.columns;
  return (row / shape.rows * blocks.rows + along(row % shape.rows, block.rows)) * blocks.columns +
         along(index % shape.columns, block.columns);
}

::testing::AssertionResult same(const Quantized& actual, const Quantized& expected) {
  ::testing::AssertionResult result = same(actual.scale, expected.scale);
  for (const auto part : {&Quantized::zero_point, &Quantized::global_scale}) {
    const std::optional<Matrix>& got = actual.*part;
    const std::optional<Matrix>& wanted = expected.*part;
    if (result && got && wanted) result = same(*got, *wanted);
  }
  return result ? same(actual.data, expected.data) : result;
}

Packed::Packed(const QuantizedView& w, const Context& context)
    : memory(packed_bytes(packed_layout(w)), kPackedAlignment),
      view(pack(w, packed_layout(w), memory.bytes(), context)) {}

void Threads::run(int count, Task task, const void* state) const {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = count - 1; index >= 0; --index) threads.emplace_back(task, state, index);
}

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const auto& target : detail::targets(Device::Kind::cpu)) names.push_back(target.name);
  return names;
}

void OnEachTarget::SetUp() {
  detail::cap_target(Device::Kind::cpu, GetParam());
  if (devices().front().target != GetParam()) GTEST_SKIP() << "the processor lacks " << GetParam();
}

void OnEachTarget::TearDown() { detail::cap_target(Device::Kind::cpu, ""); }

}  // namespace tightbit::testing
