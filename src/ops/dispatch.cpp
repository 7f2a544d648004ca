#include "ops/dispatch.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "base/check.h"
#include "cpu/backend.h"
#include "tightbit/detail/extras.h"

#ifdef TIGHTBIT_WITH_CUDA
#include "cuda/backend.h"
#endif

namespace tightbit {
namespace {

constexpr std::array kKinds{Device::Kind::cpu, Device::Kind::cuda};
// A cap is the index of an architecture, or one of these.
constexpr int kCapNotRead = -2;
constexpr int kNoCap = -1;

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

std::optional<int> architecture_named(const Backend& backend, std::string_view name) {
  const std::span<const Architecture> all = backend.architectures();
  const auto found = std::ranges::find(all, name, &Architecture::name);
  return found == all.end() ? std::nullopt : std::optional<int>(found - all.begin());
}

int parse_cap(const char* op, const Backend& backend, std::string_view name) {
  if (name.empty()) return kNoCap;
  if (const std::optional<int> index = architecture_named(backend, name)) return *index;
  std::string names;
  for (const Architecture& known : backend.architectures())
    names += join(names.empty() ? "" : ", ", known.name);
  reject(op, backend.cap_variable(), " must be one of ", names, ", got '", name, "'");
}

/// The variable is read once, by the first call that needs it.
int current_cap(const char* op, const Backend& backend, Device::Kind kind) {
  int cap = cap_of(kind).load(std::memory_order_relaxed);
  if (cap == kCapNotRead) {
    const char* name = std::getenv(backend.cap_variable());
    cap = parse_cap(op, backend, name == nullptr ? "" : name);
    cap_of(kind).store(cap, std::memory_order_relaxed);
  }
  return cap;
}

/// The last architecture whose features both the device and the cap include.
int best_architecture(const char* op, const Backend& backend, const Device& device) {
  const std::span<const Architecture> all = backend.architectures();
  const Features present = backend.features(device.index);
  const int cap = current_cap(op, backend, device.kind);
  const Features allowed = cap == kNoCap ? present : all[cap].features;
  int index = static_cast<int>(all.size()) - 1;
  while (index > 0 &&
         !(present.include(all[index].features) && allowed.include(all[index].features)))
    --index;
  return index;
}

Target target_of(const Backend& backend, int architecture, int processors) {
  return {architecture, backend.architectures()[architecture].features, processors};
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
  const Backend& backend = backend_for(op, device.kind);
  const int architecture = best_architecture(op, backend, device);
  Target target =
      target_of(backend, architecture, backend.processors(device.index, context.executor));
  backend.describe(device.index, target);
  target.batch_invariant = context.batch_invariant;
  require(target.processors > 0, op, "the executor must have at least one thread, got ",
          target.processors);
  return {device, target, context.stream, context.executor};
}

Queue ops::queue_on(const char* op, std::string_view target) {
  constexpr int kTypicalThreads = 8;
  constexpr int kTypicalSms = 132;
  for (const Device::Kind kind : kKinds) {
    const Backend* backend = find_backend(kind);
    if (backend == nullptr) continue;
    if (const std::optional<int> index = architecture_named(*backend, target)) {
      return {
          {kind, 0},
          target_of(*backend, *index, kind == Device::Kind::cpu ? kTypicalThreads : kTypicalSms)};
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
        const int best = best_architecture("devices", *backend, device);
        found.push_back({device, backend->device_name(index), backend->architectures()[best].name});
      } catch (const DeviceError&) {
        continue;  // A GPU that is too old for this build.
      }
    }
  }
  return found;
}

std::vector<detail::TargetInfo> detail::targets(Device::Kind kind) {
  const Backend* backend = find_backend(kind);
  if (backend == nullptr) return {};
  std::vector<TargetInfo> all;
  for (const auto& [name, features] : backend->architectures()) {
    TargetInfo& info = all.emplace_back(TargetInfo{name});
    for (std::size_t i = 0; i < kFeatureNames.size(); ++i) {
      if (features.has(static_cast<Feature>(i))) info.features.emplace_back(kFeatureNames[i]);
    }
  }
  return all;
}

void detail::cap_target(Device::Kind kind, std::string_view name) {
  constexpr const char* kOp = "cap_target";
  cap_of(kind).store(parse_cap(kOp, ops::backend_for(kOp, kind), name));
}

}  // namespace tightbit
