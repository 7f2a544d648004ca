// CUDA graphs on torch's current stream: see python/tightbit/_native/graph.py. Each op's tensor
// only names the device.
#include <bit>

#include "call.h"
#include "tightbit/detail/graph.h"

namespace tightbit::binding {
namespace {

std::int64_t create_stream_op(Tensor any) {
  const Call call("capture", any);
  return std::bit_cast<std::int64_t>(detail::create_stream(call.device_of(any)));
}

void begin_capture_op(Tensor any) {
  Call call("capture", any);
  detail::begin_capture(call.device_of(any), call.context());
}

std::int64_t end_capture_op(Tensor any) {
  Call call("capture", any);
  return std::bit_cast<std::int64_t>(detail::end_capture(call.device_of(any), call.context()));
}

void launch_graph_op(Tensor any, std::int64_t graph) {
  Call call("replay", any);
  detail::launch_graph(std::bit_cast<detail::Graph>(graph), call.device_of(any), call.context());
}

void destroy_graph_op(std::int64_t graph) {
  detail::destroy_graph(std::bit_cast<detail::Graph>(graph));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("_create_stream", boxed<&create_stream_op>);
  m.impl("_begin_capture", boxed<&begin_capture_op>);
  m.impl("_end_capture", boxed<&end_capture_op>);
  m.impl("_launch_graph", boxed<&launch_graph_op>);
  m.impl("_destroy_graph", boxed<&destroy_graph_op>);
}

}  // namespace tightbit::binding
