set(TIGHTBIT_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, for a target that it is not installed for")
if(TIGHTBIT_GTEST_SOURCE)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${TIGHTBIT_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest REQUIRED)
endif()
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tightbit_tests ${test_sources})
target_include_directories(tightbit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_source_files_properties(version_test.cpp PROPERTIES
  COMPILE_DEFINITIONS TIGHTBIT_PACKAGE_VERSION="${PROJECT_VERSION}")
target_link_libraries(tightbit_tests PRIVATE tightbit tightbit_options GTest::gtest_main)
if(CMAKE_CROSSCOMPILING_EMULATOR MATCHES "qemu-aarch64")
  include(emulated.cmake)
else()
  gtest_discover_tests(tightbit_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endif()

if(NOT tightbit_cpu_family STREQUAL "portable")
  add_test(NAME Baseline.CannotReachNewerCode
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-baseline ${tightbit_cpu_family} $<TARGET_FILE:tightbit>)
  set_tests_properties(Baseline.CannotReachNewerCode PROPERTIES
    ENVIRONMENT "NM=${CMAKE_NM};OBJDUMP=${CMAKE_OBJDUMP}")
endif()
