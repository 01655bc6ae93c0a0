string(COMPARE NOTEQUAL "${AIV_SANITIZE}" "" is_sanitized)
add_library(aiv_moe STATIC
  buffer_cache.cpp messages.cpp permutation.cpp rows.cpp swiglu.cpp thin_matmul.cpp token_routing.cpp)

# GCC vectorizes these loops only at -O3, and float comparisons only if they cannot trap. Without contraction,
# every instruction set gives the same bits.
set(options -fno-trapping-math -ffp-contract=off $<$<NOT:${is_sanitized}>:-O3>)
target_compile_options(aiv_moe PRIVATE ${options})

# Compiles row_kernels.cpp with the flags of one instruction set, defining aiv::moe::k<name>Kernels.
function(add_row_kernels name)
  add_library(aiv_moe_${name} OBJECT row_kernels.cpp)
  target_compile_definitions(aiv_moe_${name} PRIVATE AIV_ROW_KERNELS=k${name}Kernels)
  target_compile_options(aiv_moe_${name} PRIVATE ${options} ${ARGN})
  target_sources(aiv_moe PRIVATE $<TARGET_OBJECTS:aiv_moe_${name}>)
endfunction()

add_row_kernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_row_kernels(Avx2 -mavx2 -mf16c)
  add_row_kernels(Avx512 -mavx512f -mavx512bw -mavx512vl -mf16c)
endif()
