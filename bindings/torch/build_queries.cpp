// What this build holds and finds, and its settings. The schemas are in
// python/tightbit/_native/library.py.
#include <atomic>

#include <array>
#include <functional>

#include "call.h"
#include "json.h"
#include "tightbit/detail/extras.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::binding {
namespace {

Device::Kind kind_of(bool cuda) { return cuda ? Device::Kind::cuda : Device::Kind::cpu; }

std::string version_query() {
  return std::to_string(TIGHTBIT_VERSION_MAJOR) + '.' + std::to_string(TIGHTBIT_VERSION_MINOR) +
         '.' + std::to_string(TIGHTBIT_VERSION_PATCH);
}

std::string formats_query() {
  const auto describe = [](const Format& format) {
    const std::array block{format.default_block.rows, format.default_block.columns};
    return Json::object(
        {{"name", format.name},
         {"data_dtype", name_of(format.data_dtype)},
         {"block_size", format.block_size},
         {"type_size", format.type_size},
         {"scale_dtype", name_of(format.scale_dtype)},
         {"other_scale_dtype", format.other_scale_dtype ? name_of(*format.other_scale_dtype) : ""},
         {"has_fixed_block", format.has_fixed_block},
         {"has_global_scale", format.has_global_scale},
         {"has_inline_scales", format.has_inline_scales},
         {"is_weight_only", format.is_weight_only},
         {"zero_point_dtype", format.zero_point_dtype ? name_of(*format.zero_point_dtype) : ""},
         {"default_block", Json::array(block, std::identity{})}});
  };
  return Json::array(formats(), describe).text();
}

std::string devices_query() {
  const auto describe = [](const DeviceInfo& info) {
    const bool cpu = info.device.kind == Device::Kind::cpu;
    return Json::object({{"device", cpu ? "cpu" : "cuda:" + std::to_string(info.device.index)},
                         {"name", info.name},
                         {"target", info.target}});
  };
  return Json::array(devices(), describe).text();
}

std::string targets_query(bool cuda) {
  const auto describe = [](const detail::TargetInfo& target) {
    return Json::object(
        {{"name", target.name}, {"features", Json::array(target.features, std::identity{})}});
  };
  return Json::array(detail::targets(kind_of(cuda)), describe).text();
}

std::string argument_error_query() { return last_argument_error(); }

void cap_target(bool cuda, std::string name) { detail::cap_target(kind_of(cuda), name); }

std::atomic<std::int64_t> tuning_changes = 0;

std::int64_t tuning_changes_query() { return tuning_changes; }

void clear_tuning() {
  detail::clear_tuning();
  ++tuning_changes;
}

void set_tuning(std::string device, std::string product, std::int64_t bucket, std::string kernel,
                std::string configuration) {
  detail::set_tuning({device, product, bucket}, kernel, configuration);
  ++tuning_changes;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("_version", boxed<&version_query>);
  m.impl("_formats", boxed<&formats_query>);
  m.impl("_devices", boxed<&devices_query>);
  m.impl("_targets", boxed<&targets_query>);
  m.impl("_last_argument_error", boxed<&argument_error_query>);
  m.impl("_cap_target", boxed<&cap_target>);
  m.impl("_set_tuning", boxed<&set_tuning>);
  m.impl("_clear_tuning", boxed<&clear_tuning>);
  m.impl("_tuning_changes", boxed<&tuning_changes_query>);
}

}  // namespace tightbit::binding
