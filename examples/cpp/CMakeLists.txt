cmake_minimum_required(VERSION 3.20)
project(encode LANGUAGES CXX)

find_package(hotops 0.1 REQUIRED)
add_executable(encode encode.cpp)
target_link_libraries(encode PRIVATE hotops::core)
