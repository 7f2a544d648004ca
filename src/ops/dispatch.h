// From a device to its back end and target.
#pragma once

#include <string_view>

#include "backend/backend.h"

namespace tightbit::ops {

/// Throws if this build has no kernels for that kind of device.
const Backend& backend_for(const char* op, Device::Kind kind);

Queue queue_for(const char* op, const Device& device, const Context& context);

/// A typical device with the named architecture, present here or not.
Queue queue_on(const char* op, std::string_view target);

}  // namespace tightbit::ops
