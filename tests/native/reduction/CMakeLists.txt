cmake_minimum_required(VERSION 3.18)
project(reduction_driver LANGUAGES CXX)

set(AIV_PYTHON OFF CACHE BOOL "")
set(AIV_WERROR ON CACHE BOOL "")
add_subdirectory(../../.. product EXCLUDE_FROM_ALL)

add_executable(driver driver.cpp)
target_compile_features(driver PRIVATE cxx_std_20)
target_include_directories(driver PRIVATE ../../../native ../../../third_party)
target_link_libraries(driver PRIVATE aiv_reduction)
