cmake_minimum_required(VERSION 3.25)
project(tightbit_example LANGUAGES CXX)

find_package(tightbit 0.1 REQUIRED)

add_executable(multiply multiply.cpp)
target_link_libraries(multiply PRIVATE tightbit::tightbit)
