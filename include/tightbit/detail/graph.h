// CUDA graphs. Not public: it may change. Only a build with the GPU's kernels defines these.
#pragma once

#include "tightbit/context.h"

namespace tightbit::detail {

/// An instantiated graph.
using Graph = void*;

/// One that does not wait for the default stream.
void* create_stream(const Device& device);

/// Of the context's stream. Other threads may go on calling CUDA.
void begin_capture(const Device& device, const Context& context);
/// The capture has ended even if this throws.
Graph end_capture(const Device& device, const Context& context);
void launch_graph(Graph graph, const Device& device, const Context& context);
/// Launches that are under way still finish.
void destroy_graph(Graph graph);

}  // namespace tightbit::detail
