#include "call.h"

#include "invariance.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <memory>

#include "tightbit/detail/extras.h"

namespace tightbit::binding {
namespace {

struct DTypeNames {
  DType ours;
  ScalarType torch;
  std::int32_t (*shim)();
};

constexpr std::array<DTypeNames, 11> kDTypes{{
    {DType::float32, ScalarType::Float, aoti_torch_dtype_float32},
    {DType::float16, ScalarType::Half, aoti_torch_dtype_float16},
    {DType::bfloat16, ScalarType::BFloat16, aoti_torch_dtype_bfloat16},
    {DType::float8_e4m3fn, ScalarType::Float8_e4m3fn, aoti_torch_dtype_float8_e4m3fn},
    {DType::float8_e4m3fnuz, ScalarType::Float8_e4m3fnuz, aoti_torch_dtype_float8_e4m3fnuz},
    {DType::float8_e5m2, ScalarType::Float8_e5m2, aoti_torch_dtype_float8_e5m2},
    {DType::float8_e5m2fnuz, ScalarType::Float8_e5m2fnuz, aoti_torch_dtype_float8_e5m2fnuz},
    {DType::int8, ScalarType::Char, aoti_torch_dtype_int8},
    {DType::uint8, ScalarType::Byte, aoti_torch_dtype_uint8},
    {DType::int32, ScalarType::Int, aoti_torch_dtype_int32},
    {DType::int64, ScalarType::Long, aoti_torch_dtype_int64},
}};

/// Set in a child that was forked after torch's workers had started. It has none of them, and
/// OpenMP would wait for them for ever.
bool has_lost_workers = false;

class TorchExecutor final : public Executor {
 public:
  [[nodiscard]] int threads() const override {
    return has_lost_workers ? 1 : static_cast<int>(torch::stable::get_num_threads());
  }

  void run(int count, Task task, const void* state) const override {
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, [] { has_lost_workers = true; });
    torch::stable::parallel_for(0, count, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t index = begin; index < end; ++index) task(state, static_cast<int>(index));
    });
  }
};

/// A CPU-only torch lacks this function, so it is looked up at run time.
void* current_stream(int device) {
  using Getter = AOTITorchError (*)(std::int32_t, void**);
  static const Getter getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return library == nullptr
               ? nullptr
               : reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  if (getter == nullptr) throw DeviceError("tightbit: this torch has no NVIDIA CUDA support");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

struct Axis {
  std::int64_t extent = 1;
  std::int64_t stride = 0;
};

/// The first `count` axes as one, if a single stride walks through them.
std::optional<Axis> fold_axes(const std::int64_t* sizes, const std::int64_t* strides,
                              std::int64_t count, bool empty) {
  Axis folded;
  for (std::int64_t axis = count - 1; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    if (folded.extent == 1) folded.stride = strides[axis];
    if (!empty && strides[axis] != folded.extent * folded.stride) return std::nullopt;
    folded.extent *= sizes[axis];
  }
  return folded;
}

/// malloc maps a large block afresh each time, and faulting it in by small pages takes several
/// times as long as a conversion that fills it. This is only advice, so a refusal is ignored.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  constexpr std::size_t kLarge = 8 * kHugePage;
  if (bytes >= kLarge && std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

std::string& last_argument_error() {
  thread_local std::string message;
  return message;
}

Integers sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

Integers sizes_for(const Tensor& like, const Shape& shape) {
  Integers sizes = sizes_of(like);
  const std::size_t rank = sizes.size();
  if (shape.batch == 1) std::ranges::fill(sizes, 1);
  if (rank > 0) sizes[rank - 1] = shape.columns;
  if (rank > 1) sizes[rank - 2] = shape.rows;
  return sizes;
}

Call::Call(const char* op, const Tensor& first) : op_(op), device_(device_of(first)) {}

Device Call::device_of(const Tensor& tensor) const {
  if (tensor.is_cuda()) return Device::cuda(tensor.get_device_index());
  if (!tensor.is_cpu()) {
    require(false, "tensors must be on the CPU or a CUDA device, got torch device type ",
            static_cast<int>(tensor.device().type()));
  }
  return Device::cpu();
}

DType Call::dtype(ScalarType type) const {
  const auto* found = std::ranges::find(kDTypes, type, &DTypeNames::torch);
  if (found == kDTypes.end()) {
    require(false,
            "values must be float32, float16 or bfloat16, and codes, scales and zero points of "
            "their format's dtypes, got a tensor of ",
            type == ScalarType::Double ? "float64" : torch::headeronly::toString(type));
  }
  return found->ours;
}

std::optional<MutableView> Call::try_view(const Tensor& tensor, Fold fold) const {
  std::int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  require(layout == aoti_torch_layout_strided(), "tensors must be dense, got a sparse one");
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  auto leading = static_cast<std::int64_t>(sizes.size());
  const auto take_last = [&] {
    if (leading == 0) return Axis{};
    --leading;
    return Axis{sizes[leading], strides[leading]};
  };
  const Axis columns = take_last();
  Axis rows = fold == Fold::into_batch ? take_last() : Axis{};
  const bool empty = std::ranges::find(sizes, 0) != sizes.end();
  std::optional<Axis> batch = fold_axes(sizes.data(), strides.data(), leading, empty);
  void* data = tensor.data_ptr();
  const DType type = dtype(tensor.scalar_type());
  if (!batch || reinterpret_cast<std::uintptr_t>(data) % size_of(type) != 0) return std::nullopt;
  if (fold == Fold::into_rows) std::swap(rows, *batch);
  return MutableView{data, type, Shape{batch->extent, rows.extent, columns.extent},
                     Strides{batch->stride, rows.stride, columns.stride}, device_of(tensor)};
}

MutableView Call::view(const Tensor& tensor, Fold fold) {
  if (const std::optional<MutableView> direct = try_view(tensor, fold)) return *direct;
  return output(kept_.emplace_back(torch::stable::contiguous(torch::stable::clone(tensor))), fold);
}

std::optional<MutableView> Call::view(const MaybeTensor& tensor, Fold fold) {
  if (!tensor) return std::nullopt;
  return view(*tensor, fold);
}

View Call::rows(const Tensor& tensor, Fold fold) {
  const View direct = view(tensor, fold);
  if (direct.strides.column == 1 || direct.shape.columns <= 1) return direct;
  const Tensor dense = kept_.emplace_back(torch::stable::contiguous(tensor));
  return view(dense, fold);
}

MutableView Call::output(const Tensor& tensor, Fold fold) {
  if (const std::optional<MutableView> direct = try_view(tensor, fold)) return *direct;
  const Integers sizes = sizes_of(tensor);
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    require(sizes[axis] <= 1 || tensor.strides()[axis] != 0,
            "an output is written, so its elements must not overlap, got stride 0 on axis ", axis);
  }
  const Tensor dense = allocate(sizes, dtype(tensor.scalar_type()));
  stand_ins_.emplace_back(tensor, dense);
  return try_view(dense, fold).value_or(MutableView{});
}

void Call::finish() {
  for (auto& [tensor, stand_in] : stand_ins_) torch::stable::copy_(tensor, stand_in);
}

MutableView Call::as_codes(MutableView view, const Format& format) {
  if (view.dtype == DType::uint8) view.dtype = format.data_dtype;
  return view;
}

MutableQuantizedView Call::quantized(const Parts& parts, const Format& format, Block block,
                                     Fold fold) {
  require(parts.scale.has_value() || format.has_inline_scales, format.name,
          " needs a scale, got none");
  return {.format = &format,
          .block = block,
          .data = as_codes(view(parts.data, fold), format),
          .scale = view(parts.scale, fold).value_or(MutableView{}),
          .zero_point = view(parts.zero_point, fold),
          .global_scale = view(parts.global_scale, fold)};
}

MutableQuantizedView Call::swizzled(const Parts& parts, const Format& format, Block block) {
  MutableQuantizedView q = quantized(parts, format, block, Fold::into_rows);
  const Shape blocks = scale_shape(q.block, q.shape());
  require(parts.scale.has_value() && parts.scale->is_contiguous(),
          "swizzled scales must be contiguous");
  require(q.scale.shape.count() == detail::swizzled_bytes(blocks), "the swizzled scales of ",
          blocks.rows, " rows of ", blocks.columns, " blocks must have ",
          detail::swizzled_bytes(blocks), " bytes, got ", q.scale.shape.count());
  q.scale =
      MutableView::matrix(q.scale.data, q.scale.dtype, blocks.rows, blocks.columns, q.scale.device);
  return q;
}

PackedView Call::packed(const Tensor& buffer, const PackedLayout& layout) {
  require(buffer.scalar_type() == ScalarType::Byte && buffer.is_contiguous(),
          "a packed buffer must be contiguous uint8, got ",
          torch::headeronly::toString(buffer.scalar_type()));
  return {layout, buffer.data_ptr(), static_cast<std::size_t>(buffer.numel()), device_of(buffer)};
}

Tensor Call::allocate(const Integers& sizes, DType dtype) const {
  Integers strides(sizes.size(), 1);
  for (auto axis = std::ssize(sizes) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(sizes[axis], 1);
  }
  const bool cuda = device_.kind == Device::Kind::cuda;
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      std::ssize(sizes), sizes.data(), strides.data(),
      std::ranges::find(kDTypes, dtype, &DTypeNames::ours)->shim(),
      cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(), device_.index, &handle);
  if (status != AOTI_TORCH_SUCCESS) {
    std::ostringstream text;
    text << "tightbit: " << op_ << " is out of memory for a " << name_of(dtype)
         << " tensor of size";
    for (const std::int64_t size : sizes) text << ' ' << size;
    throw DeviceError(text.str());
  }
  Tensor tensor(handle);
  if (!cuda) prefer_huge_pages(tensor.data_ptr(), tensor.numel() * size_of(dtype));
  return tensor;
}

std::span<std::byte> Call::workspace(std::size_t bytes) {
  if (bytes == 0) return {};
  const Tensor& memory =
      kept_.emplace_back(allocate({static_cast<std::int64_t>(bytes)}, DType::uint8));
  return {static_cast<std::byte*>(memory.data_ptr()), bytes};
}

std::span<std::byte> Call::workspace(std::size_t bytes, std::vector<std::byte>& kept) {
  constexpr std::size_t kMostKeptBytes = 256 * 1024;
  if (bytes > kMostKeptBytes || device_ != Device::cpu()) return workspace(bytes);
  if (kept.size() < bytes) kept = std::vector<std::byte>(bytes);
  return std::span(kept).first(bytes);
}

Context Call::context(std::size_t workspace_bytes) {
  static const TorchExecutor executor;
  void* stream = device_.kind == Device::Kind::cuda ? current_stream(device_.index) : nullptr;
  return {workspace(workspace_bytes), stream, &executor, is_batch_invariant()};
}

}  // namespace tightbit::binding
