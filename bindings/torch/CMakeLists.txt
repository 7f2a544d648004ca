# The library that the Python package loads. It uses no Python C API, and only torch's stable ABI.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_status ERROR_QUIET)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "The torch binding needs torch 2.10 or later in ${Python_EXECUTABLE}")
endif()
find_library(torch_cpu_library torch_cpu PATHS "${torch_root}/lib" NO_DEFAULT_PATH REQUIRED NO_CACHE)

add_library(tightbit_torch MODULE build_queries.cpp call.cpp convert_ops.cpp linear_ops.cpp
  producer_ops.cpp)
target_include_directories(tightbit_torch SYSTEM PRIVATE "${torch_root}/include")
target_compile_definitions(tightbit_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(tightbit_torch PRIVATE tightbit tightbit_options "${torch_cpu_library}" ${CMAKE_DL_LIBS})
# Nothing is exported, so the static CUDA runtime cannot meet torch's. `import torch` has already
# loaded libtorch_cpu, so the library needs no search path.
target_link_options(tightbit_torch PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
set_target_properties(tightbit_torch PROPERTIES SKIP_BUILD_RPATH ON)

if(SKBUILD)
  install(TARGETS tightbit_torch LIBRARY DESTINATION tightbit COMPONENT python)
else()
  set_target_properties(tightbit_torch PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/tightbit")
endif()
