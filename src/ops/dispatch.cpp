#include "ops/dispatch.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <limits>

#include "base/check.h"
#include "cpu/backend.h"
#include "tightbit/detail/extras.h"

#ifdef TIGHTBIT_WITH_CUDA
#include "cuda/backend.h"
#endif

namespace tightbit {
namespace {

constexpr std::array kKinds{Device::Kind::cpu, Device::Kind::cuda};
constexpr int kCapNotRead = -1;
constexpr int kNoCap = std::numeric_limits<int>::max();

const Backend* find_backend(Device::Kind kind) {
  if (kind == Device::Kind::cpu) return &cpu::backend();
#ifdef TIGHTBIT_WITH_CUDA
  return &cuda::backend();
#else
  return nullptr;
#endif
}

std::atomic<int>& cap_of(Device::Kind kind) {
  static std::array<std::atomic<int>, kKinds.size()> caps{kCapNotRead, kCapNotRead};
  return caps.at(static_cast<std::size_t>(kind));
}

std::optional<int> level_named(const Backend& backend, std::string_view name) {
  int level = 0;
  for (const char* known : backend.target_names()) {
    if (name == known) return level;
    ++level;
  }
  return std::nullopt;
}

int parse_cap(const char* op, const Backend& backend, std::string_view name) {
  if (name.empty()) return kNoCap;
  if (const std::optional<int> level = level_named(backend, name)) return *level;
  std::string names;
  for (const char* known : backend.target_names()) names += join(names.empty() ? "" : ", ", known);
  reject(op, backend.cap_variable(), " must be one of ", names, ", got '", name, "'");
}

/// The variable is read once, by the first call that needs it.
int level_cap(const char* op, const Backend& backend, Device::Kind kind) {
  int cap = cap_of(kind).load(std::memory_order_relaxed);
  if (cap == kCapNotRead) {
    const char* name = std::getenv(backend.cap_variable());
    cap = parse_cap(op, backend, name == nullptr ? "" : name);
    cap_of(kind).store(cap, std::memory_order_relaxed);
  }
  return cap;
}

Target capped_target(const char* op, const Device& device, const Executor* executor) {
  const Backend& backend = ops::backend_for(op, device.kind);
  Target target = backend.detect(device.index, executor);
  target.level = min_of(target.level, level_cap(op, backend, device.kind));
  return target;
}

}  // namespace

const Backend& ops::backend_for(const char* op, Device::Kind kind) {
  const Backend* backend = find_backend(kind);
  require(backend != nullptr, op,
          "got data on a GPU, but this build has no CUDA kernels. Reinstall tightbit with nvcc "
          "(CUDA 13) on the PATH, or move the data to the CPU");
  return *backend;
}

Queue ops::queue_for(const char* op, const Device& device, const Context& context) {
  require(device.kind != Device::Kind::cpu || context.executor != nullptr, op,
          "a call on the CPU needs an executor, got null");
  const Target target = capped_target(op, device, context.executor);
  require(target.processors > 0, op, "the executor must have at least one thread, got ",
          target.processors);
  return {device, target, context.stream, context.executor};
}

Queue ops::queue_on(const char* op, std::string_view target) {
  constexpr int kTypicalThreads = 8;
  constexpr int kTypicalMultiprocessors = 132;
  for (const Device::Kind kind : kKinds) {
    const Backend* backend = find_backend(kind);
    if (backend == nullptr) continue;
    if (const std::optional<int> level = level_named(*backend, target)) {
      return {{kind, 0},
              {*level, kind == Device::Kind::cpu ? kTypicalThreads : kTypicalMultiprocessors}};
    }
  }
  reject(op, "this build has no target named '", target, "'");
}

bool built_with_cuda() { return find_backend(Device::Kind::cuda) != nullptr; }

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found;
  for (const Device::Kind kind : kKinds) {
    const Backend* backend = find_backend(kind);
    for (int index = 0; backend != nullptr && index < backend->device_count(); ++index) {
      const Device device{kind, index};
      try {
        const int level = capped_target("devices", device, nullptr).level;
        found.push_back({device, backend->device_name(index), backend->target_names()[level]});
      } catch (const DeviceError&) {
        continue;  // A GPU that is too old for this build.
      }
    }
  }
  return found;
}

std::vector<std::string> detail::targets(Device::Kind kind) {
  const Backend* backend = find_backend(kind);
  if (backend == nullptr) return {};
  return {backend->target_names().begin(), backend->target_names().end()};
}

void detail::cap_target(Device::Kind kind, std::string_view name) {
  constexpr const char* kOp = "cap_target";
  cap_of(kind).store(parse_cap(kOp, ops::backend_for(kOp, kind), name));
}

}  // namespace tightbit
