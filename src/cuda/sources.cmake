# The GPU back end, if there is a CUDA 13 compiler. Sets tightbit_has_cuda.
set(tightbit_has_cuda OFF)
if(TIGHTBIT_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # A toolkit may have been installed since the last look.
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT TIGHTBIT_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "tightbit: building for the CPU only, as nvcc is missing or TIGHTBIT_CUDA is off")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 80)  # For CMake's own checks: each file's are given below.
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  message(NOTICE "tightbit: building for the CPU only, as nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 13")
  return()
endif()
find_package(CUDAToolkit 13 REQUIRED)
# CMake learnt nvcc's flag for C++20 in 3.25.2, and Debian 12 has 3.25.1.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()
set(tightbit_has_cuda ON)

set(folder ${CMAKE_CURRENT_LIST_DIR})
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS ${folder}/*.cpp)
file(GLOB common_kernels CONFIGURE_DEPENDS ${folder}/*/*.cu ${folder}/matmul/generic/*.cu src/bench/*.cu)
file(GLOB sm80_kernels CONFIGURE_DEPENDS ${folder}/matmul/sm80/*.cu)
file(GLOB_RECURSE sm90_kernels CONFIGURE_DEPENDS ${folder}/matmul/sm90/*.cu)

set(sm80 "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_80,code=compute_80")
set(sm90 "-gencode=arch=compute_90a,code=sm_90a")
# When Hopper is made to take the sm_80 path, it runs machine code made from that very PTX.
set(sm80_on_sm90 "-gencode=arch=compute_80,code=sm_90")
set_source_files_properties(${common_kernels} PROPERTIES COMPILE_OPTIONS "${sm80};${sm90}")
set_source_files_properties(${sm80_kernels} PROPERTIES COMPILE_OPTIONS "${sm80};${sm80_on_sm90}")
set_source_files_properties(${sm90_kernels} PROPERTIES COMPILE_OPTIONS "${sm90}")

target_sources(tightbit PRIVATE ${host_sources} ${common_kernels} ${sm80_kernels} ${sm90_kernels})
target_compile_definitions(tightbit PRIVATE TIGHTBIT_WITH_CUDA)
target_compile_options(tightbit PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;--fmad=false;--compress-mode=size>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-ffp-contract=off,-fvisibility=hidden;-Xptxas=--warn-on-spills>")
target_link_libraries(tightbit PRIVATE CUDA::cudart_static)
set_target_properties(tightbit PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
# The target was made before the language was enabled, so it has not picked this up.
set_property(TARGET tightbit PROPERTY CUDA_COMPILER_LAUNCHER ${CMAKE_CUDA_COMPILER_LAUNCHER})
