cmake_minimum_required(VERSION 3.25)

set(version_header ${CMAKE_CURRENT_SOURCE_DIR}/include/tightbit/version.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_header})
file(STRINGS ${version_header} version_lines REGEX "^#define TIGHTBIT_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_numbers "${version_lines}")
list(JOIN version_numbers . version)
project(tightbit VERSION ${version} LANGUAGES CXX)

option(TIGHTBIT_CUDA "Build the GPU kernels, if nvcc is there" ON)
option(TIGHTBIT_AVX512 "Build the AVX-512 kernels, on x86-64" ON)
option(TIGHTBIT_TORCH "Build the torch binding" OFF)
option(TIGHTBIT_TESTS "Build the C++ tests" OFF)
option(TIGHTBIT_SANITIZE "Build with ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)

# Contraction is off so that every back end rounds alike: a fused multiply-add is always written
# out. Nothing reads errno or the floating-point flags, and saying so lets loops vectorize.
add_library(tightbit_options INTERFACE)
target_compile_options(tightbit_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
  # GCC 12 can rewrite a loop's addresses from a base of zero, take that for a null pointer, and then
  # drop every call to the function.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-delete-null-pointer-checks>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(TIGHTBIT_SANITIZE)
  # ASan finds what the null and object-size checks would, and they are slow to compile.
  target_compile_options(tightbit_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize=null,object-size;-fno-sanitize-recover=all>")
  target_compile_definitions(tightbit_options INTERFACE _GLIBCXX_ASSERTIONS)
  target_link_options(tightbit_options INTERFACE -fsanitize=address,undefined)
endif()

file(GLOB core_sources CONFIGURE_DEPENDS
  src/base/*.cpp src/formats/*.cpp src/reference/*.cpp src/ops/*.cpp src/bench/*.cpp)
add_library(tightbit STATIC ${core_sources})
add_library(tightbit::tightbit ALIAS tightbit)
target_compile_features(tightbit PUBLIC cxx_std_20)
target_include_directories(tightbit
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(tightbit PRIVATE $<BUILD_INTERFACE:tightbit_options>)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(tightbit PRIVATE OpenMP::OpenMP_CXX)
endif()

include(src/cpu/sources.cmake)
include(src/cuda/sources.cmake)

if(TIGHTBIT_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(TIGHTBIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tightbit)
configure_package_config_file(cmake/tightbitConfig.cmake.in tightbitConfig.cmake
  INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(tightbitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS tightbit EXPORT tightbitTargets)
install(DIRECTORY include/ TYPE INCLUDE PATTERN detail EXCLUDE)
install(EXPORT tightbitTargets NAMESPACE tightbit:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/tightbitConfig.cmake ${PROJECT_BINARY_DIR}/tightbitConfigVersion.cmake
  DESTINATION ${package_folder})
