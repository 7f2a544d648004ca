find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tightbit_tests ${test_sources})
target_include_directories(tightbit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tightbit_tests PRIVATE tightbit tightbit_options GTest::gtest_main)
gtest_discover_tests(tightbit_tests DISCOVERY_MODE PRE_TEST)
