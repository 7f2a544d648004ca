// A bad argument gets an error that names the op and the values received, and nothing is written.
#include "product.h"

namespace tightbit::testing {
namespace {

void expect_rejected(const std::function<void()>& call, std::initializer_list<const char*> words) {
  try {
    call();
    ADD_FAILURE() << "no error that mentions " << *words.begin();
  } catch (const ArgumentError& error) {
    for (const char* word : words) {
      EXPECT_NE(std::string(error.what()).find(word), std::string::npos)
          << '"' << error.what() << "\" lacks \"" << word << '"';
    }
  }
}

class Errors : public ::testing::Test {
 protected:
  Errors() {
    x_.fill([] { return 1; });
    quantize(Matrix(DType::float32, {1, 5, 24}).view(), w_.view());
  }

  void TearDown() override { EXPECT_TRUE(same(out_, Matrix(DType::int32, {1, 3, 5}))); }

  void expect_linear_rejected(const std::function<void(LinearArguments&)>& spoil,
                              std::initializer_list<const char*> words) const {
    LinearArguments spoiled = arguments_;
    spoil(spoiled);
    expect_rejected([&] { run_linear(spoiled, default_executor()); }, words);
  }

  const Matrix x_{DType::bfloat16, {1, 3, 24}};
  const Quantized w_{format_named("int8"), {1, 5, 24}, Block::row(), false};
  const Matrix out_{DType::float32, {1, 3, 5}};
  const LinearArguments arguments_ = Product{x_, w_}.arguments(out_);
};

TEST_F(Errors, LinearOperands) {
  using Call = LinearArguments;
  expect_linear_rejected([](Call& a) { std::get<View>(a.x).shape.columns = 23; },
                         {"linear", "23", "24"});
  expect_linear_rejected([](Call& a) { std::get<View>(a.x).dtype = DType::int8; },
                         {"linear", "int8"});
  expect_linear_rejected([](Call& a) { std::get<View>(a.x).data = nullptr; }, {"linear", "null"});
  expect_linear_rejected([](Call& a) { std::get<View>(a.x).device = Device::cuda(); },
                         {"linear", "cuda"});
  expect_linear_rejected([](Call& a) { std::get<QuantizedView>(a.w).scale.shape.rows = 4; },
                         {"w.scale", "4", "5"});
  expect_linear_rejected([](Call& a) { a.out.shape.rows = 2; }, {"out", "2", "3"});
  expect_linear_rejected([](Call& a) { a.out.strides = {0, 1, 3}; }, {"out", "contiguous"});
  expect_linear_rejected([&](Call& a) { a.bias = x_.view(); }, {"bias", "24", "5"});
}

TEST_F(Errors, AWorkspaceOneByteShort) {
  const std::size_t bytes = linear_workspace_bytes(arguments_);
  ASSERT_GT(bytes, 0);
  const Memory workspace(bytes - 1);
  expect_rejected([&] { linear(arguments_, {workspace.bytes()}); },
                  {"workspace", std::to_string(bytes).c_str(), std::to_string(bytes - 1).c_str()});
}

TEST_F(Errors, PackedBuffers) {
  const Packed packed(w_.view());
  const auto with = [&](auto change) {
    return [&packed, change](LinearArguments& arguments) {
      change(arguments.w.emplace<PackedView>(packed.view));
    };
  };
  expect_linear_rejected(with([](PackedView& w) { w.layout.id = 12345; }), {"layout id 12345"});
  expect_linear_rejected(with([](PackedView& w) { w.bytes = 17; }), {"packed buffer", "17"});
  expect_rejected([&] { pack(w_.view(), packed.view.layout, packed.memory.bytes().first(33)); },
                  {"pack", "33"});
  const Quantized other(format_named("fp8_e5m2"), {1, 5, 24}, Block::row(), false);
  expect_rejected([&] { unpack(packed.view, other.view()); }, {"unpack", "int8", "fp8_e5m2"});
  MutableQuantizedView overlapping = w_.view();
  overlapping.scale.strides.row = 0;
  expect_rejected([&] { unpack(packed.view, overlapping); }, {"unpack", "out.scale", "overlap"});
}

TEST_F(Errors, Conversions) {
  expect_rejected([&] { cast(x_.view(), out_.view()); }, {"cast", "float32"});
  expect_rejected([&] { quantize(x_.view(), w_.view()); }, {"quantize", "3", "5"});
  expect_rejected([&] { dequantize(w_.view(), out_.view()); }, {"dequantize", "24"});
}

TEST_F(Errors, GgufBlocks) {
  const Format& format = format_named("q4_k");
  const Matrix x(DType::float32, {1, 2, 256});
  const Quantized q(format, x.view().shape, {}, false);
  expect_rejected([&] { quantize(x_.view(), q.view()); }, {"quantize", "q4_k", "256", "24"});
  expect_rejected([&] { quantize(x.view(), q.view(), {ScaleRule::ceil}); },
                  {"quantize", "q4_k", "ceil"});
  expect_rejected([&] { quantize_static(x.view(), format, {q.block}, q.data.view()); },
                  {"quantize", "q4_k", "static"});
  QuantizedView cut = q.view();
  cut.data.shape.columns = 143;
  expect_rejected([&] { dequantize(cut, x.view()); }, {"dequantize", "144", "143"});
  EXPECT_TRUE(same(q, Quantized(format, q.shape, {}, false)));
}

TEST_F(Errors, Settings) {
  expect_rejected([] { detail::cap_target(Device::Kind::cpu, "sse9"); },
                  {"TIGHTBIT_CPU_ISA", "portable", "sse9"});
  expect_rejected([&] { run_linear(arguments_, default_executor(), {.choice = 99}); },
                  {"choice", "99"});
  expect_rejected([&] { linear(arguments_, {.executor = nullptr}); }, {"executor"});
  const Threads none(0);
  expect_rejected([&] { linear(arguments_, {.executor = &none}); }, {"executor", "got 0"});
}

TEST(CpuOnlyBuild, SaysWhatToDoWithGpuData) {
  if (built_with_cuda()) GTEST_SKIP() << "needs a build without CUDA";
  EXPECT_EQ(devices().size(), 1);

  const Quantized q(format_named("fp8_e4m3"), {1, 4, 32}, Block::row(), false);
  const Matrix floats(DType::float32, q.shape);
  const Matrix product(DType::float32, {1, 4, 4});
  MutableView x = floats.view();
  MutableView out = product.view();
  MutableQuantizedView w = q.view();
  for (MutableView* view : {&x, &out, &w.data, &w.scale}) view->device = Device::cuda();

  const std::function<void()> calls[] = {
      [&] { cast(x, w.data); },
      [&] { quantize(x, w); },
      [&] { quantize_static(x, *w.format, {w.block, w.scale}, w.data); },
      [&] { fused_quantize(SiluMul{x, x}, w); },
      [&] { dequantize(w, x); },
      [&] { packed_layout(w); },
      [&] { linear({View(x), QuantizedView(w), out}); },
  };
  for (const auto& call : calls) {
    expect_rejected(call, {"no CUDA kernels", "Reinstall", "nvcc", "move the data to the CPU"});
  }
}

}  // namespace
}  // namespace tightbit::testing
