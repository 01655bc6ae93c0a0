add_library(aiv_reduction STATIC reduction.cpp)

# Compiles routines.cpp with one instruction set's flags, defining aiv::reduction::k<name>.
function(add_instruction_set name)
  add_library(aiv_reduction_${name} OBJECT routines.cpp)
  target_compile_definitions(aiv_reduction_${name} PRIVATE AIV_ROUTINES=k${name})
  target_compile_options(aiv_reduction_${name} PRIVATE -ffp-contract=off ${ARGN})
  target_sources(aiv_reduction PRIVATE $<TARGET_OBJECTS:aiv_reduction_${name}>)
endfunction()

add_instruction_set(Baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_instruction_set(Avx2 -mavx2 -mf16c)
  add_instruction_set(Avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
