cmake_minimum_required(VERSION 3.18)
project(pyhccl_aiv LANGUAGES CXX)

option(AIV_PYTHON "Build the Python extension" ON)
option(AIV_WERROR "Treat compiler warnings as errors" OFF)
option(AIV_QUICK_BUILD "Skip link-time optimization and the optimization of the bindings" OFF)
set(AIV_SANITIZE "" CACHE STRING "Value of -fsanitize=, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_options(-Wall -Wextra -Wshadow -fno-plt -ffunction-sections $<$<BOOL:${AIV_WERROR}>:-Werror>)
add_link_options(-Wl,--gc-sections)
if(AIV_SANITIZE)
  add_compile_options(-fsanitize=${AIV_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${AIV_SANITIZE})
endif()

find_package(Threads REQUIRED)
include_directories(native third_party)

# The mock is a CANN install in miniature; this is its lib64.
set(AIV_MOCK_LIB_DIR pyhccl_aiv/mock_home/lib64)

add_subdirectory(native/reduction)
add_subdirectory(native/host_kernels)
add_subdirectory(native/mock_acl)
add_subdirectory(native/launcher)
add_subdirectory(native/communicator)
add_subdirectory(native/moe)
if(AIV_PYTHON)
  add_subdirectory(native/bindings)
endif()
