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

# Each virtual architecture is a pass of the front end, so Blackwell's code is made from Hopper's PTX.
function(tightbit_compile_for)
  cmake_parse_arguments(PARSE_ARGV 0 given "" "" "TARGETS;FILES")
  set(options)
  foreach(pair ${given_TARGETS})
    string(REPLACE ":" ",code=" pair ${pair})
    list(APPEND options -gencode=arch=compute_${pair})
  endforeach()
  set_source_files_properties(${given_FILES} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

set(ampere 80:sm_80 80:compute_80)
set(blackwell 90:sm_100 90:sm_120)
set(sm80 ${folder}/matmul/sm80)
tightbit_compile_for(TARGETS 90a:sm_90a FILES ${sm90_kernels})
tightbit_compile_for(TARGETS ${ampere} 90:sm_90 ${blackwell} FILES ${common_kernels} ${sm80_kernels})
# Ada runs sm_80's machine code. It has its own where FP8 conversions make a difference.
set(fp8_encoders convert/encode.cu convert/fixed_blocks.cu convert/read_once.cu convert/read_twice.cu
  convert/whole_tensor.cu fused/codes.cu)
list(TRANSFORM fp8_encoders PREPEND ${folder}/)
tightbit_compile_for(TARGETS ${ampere} 89:sm_89 90:sm_90 ${blackwell} FILES ${fp8_encoders})
# Made to take these kernels, Hopper tests the FP8 decoder of GPUs that have no such conversions.
tightbit_compile_for(TARGETS ${ampere} 89:sm_89 80:sm_90 ${blackwell} FILES ${sm80}/mma_w8a16.cu)
tightbit_compile_for(TARGETS 89:sm_89 89:compute_89 90:sm_90 90:sm_120 FILES ${sm80}/mma_w8a8_fp8.cu)
tightbit_compile_for(TARGETS 90:sm_90 120f:sm_120f FILES ${sm80}/mma_block_scaled.cu)

target_sources(tightbit PRIVATE ${host_sources} ${common_kernels} ${sm80_kernels} ${sm90_kernels})
target_compile_definitions(tightbit PRIVATE TIGHTBIT_WITH_CUDA)
target_compile_options(tightbit PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;--fmad=false;--compress-mode=size>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-ffp-contract=off,-fvisibility=hidden;-Xptxas=--warn-on-spills>")
target_link_libraries(tightbit PRIVATE CUDA::cudart_static)
set_target_properties(tightbit PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
# The target was made before the language was enabled, so it has not picked this up.
set_property(TARGET tightbit PROPERTY CUDA_COMPILER_LAUNCHER ${CMAKE_CUDA_COMPILER_LAUNCHER})
