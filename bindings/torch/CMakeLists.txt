# The library that the Python package loads. It uses no Python C API, and only torch's stable ABI.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
# That header is new in torch 2.10.
if(NOT EXISTS "${torch_root}/include/torch/csrc/stable/version.h")
  message(FATAL_ERROR "tightbit needs torch 2.10 or later: run `${Python_EXECUTABLE} -m pip install --upgrade torch`")
endif()
find_library(torch_cpu_library torch_cpu PATHS "${torch_root}/lib" NO_DEFAULT_PATH REQUIRED NO_CACHE)

add_library(tightbit_torch MODULE build_queries.cpp call.cpp convert_ops.cpp decoder_ops.cpp
  descriptor.cpp expert_ops.cpp fused_ops.cpp invariance.cpp layers_op.cpp linear_ops.cpp)
if(tightbit_has_cuda)
  target_sources(tightbit_torch PRIVATE graph_ops.cpp)
endif()
target_include_directories(tightbit_torch SYSTEM PRIVATE "${torch_root}/include")
target_compile_definitions(tightbit_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(tightbit_torch PRIVATE tightbit tightbit_options "${torch_cpu_library}" ${CMAKE_DL_LIBS})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(tightbit_torch PRIVATE LINKER:--version-script=${exports} LINKER:--as-needed)
# `import torch` has already loaded libtorch_cpu, so the library needs no search path.
set_target_properties(tightbit_torch PROPERTIES SKIP_BUILD_RPATH ON LINK_DEPENDS ${exports})

install(TARGETS tightbit_torch LIBRARY DESTINATION tightbit COMPONENT python EXCLUDE_FROM_ALL)

# An option, so that it stays as it is when `make wheel` borrows the folder of `make build`.
string(COMPARE NOTEQUAL "${SKBUILD_STATE}" wheel for_this_checkout)
option(TIGHTBIT_IN_PLACE "Put the library in the checkout's Python package" ${for_this_checkout})
if(TIGHTBIT_IN_PLACE)
  set_target_properties(tightbit_torch PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/tightbit")
endif()
