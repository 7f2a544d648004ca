#include "tightbit/detail/graph.h"

#include <memory>
#include <unordered_set>
#include <vector>

#include "cuda/runtime.h"

namespace tightbit::detail {

using cuda::check;

namespace {

/// A kernel that knows nothing of PDL, such as torch's attention, lets its dependents start only as
/// it ends. It has itself started after all before it, so they may as well start once it has.
void start_dependents_early(cudaGraph_t graph) {
  std::size_t count = 0;
  check(cudaGraphGetEdges(graph, nullptr, nullptr, nullptr, &count), "count a graph's edges");
  if (count == 0) return;
  std::vector<cudaGraphNode_t> from(count);
  std::vector<cudaGraphNode_t> to(count);
  std::vector<cudaGraphEdgeData> edges(count);
  check(cudaGraphGetEdges(graph, from.data(), to.data(), edges.data(), &count),
        "read a graph's edges");
  std::unordered_set<cudaGraphNode_t> dependents;
  for (std::size_t i = 0; i < count; ++i) {
    if (edges[i].type == cudaGraphDependencyTypeProgrammatic) dependents.insert(to[i]);
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (edges[i].type != cudaGraphDependencyTypeProgrammatic || dependents.contains(from[i]))
      continue;
    check(cudaGraphRemoveDependencies(graph, &from[i], &to[i], &edges[i], 1), "remove an edge");
    edges[i].from_port = cudaGraphKernelNodePortLaunchCompletion;
    check(cudaGraphAddDependencies(graph, &from[i], &to[i], &edges[i], 1), "add an edge");
  }
}

}  // namespace

void* create_stream(const Device& device) {
  const cuda::DeviceScope scope(device.index);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return stream;
}

void begin_capture(const Device& device, const Context& context) {
  const cuda::DeviceScope scope(device.index);
  check(cudaStreamBeginCapture(static_cast<cudaStream_t>(context.stream),
                               cudaStreamCaptureModeRelaxed),
        "begin a capture");
}

Graph end_capture(const Device& device, const Context& context) {
  const cuda::DeviceScope scope(device.index);
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(static_cast<cudaStream_t>(context.stream), &captured),
        "end a capture");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(captured, cudaGraphDestroy);
  start_dependents_early(captured);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, captured), "instantiate a graph");
  return graph;
}

void launch_graph(Graph graph, const Device& device, const Context& context) {
  const cuda::DeviceScope scope(device.index);
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph),
                        static_cast<cudaStream_t>(context.stream)),
        "launch a graph");
}

void destroy_graph(Graph graph) {
  check(cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)), "destroy a graph");
}

}  // namespace tightbit::detail
