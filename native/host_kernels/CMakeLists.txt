set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# All kernel files of all releases share this library, and hold only entry points.
file(GLOB_RECURSE common_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER common_sources EXCLUDE REGEX "/entry_points\\.cpp$")
add_library(pyhccl_aiv_host_kernels SHARED ${common_sources})
target_link_libraries(pyhccl_aiv_host_kernels PRIVATE aiv_reduction)
target_link_options(pyhccl_aiv_host_kernels PRIVATE LINKER:--version-script=${exports})
# A unity build lets a round inline across its files.
set_target_properties(pyhccl_aiv_host_kernels PROPERTIES UNITY_BUILD ON LINK_DEPENDS ${exports})
install(TARGETS pyhccl_aiv_host_kernels LIBRARY DESTINATION ${AIV_MOCK_LIB_DIR})

# Builds and installs one kernel file of a release. The other arguments are macros for entry_points.cpp.
function(add_kernel_file release file_name)
  string(MAKE_C_IDENTIFIER "kRelease_${release}" traits)
  set(target ${file_name}_${release})
  add_library(${target} MODULE entry_points.cpp)
  target_compile_definitions(${target} PRIVATE AIV_RELEASE=${traits} ${ARGN})
  target_link_libraries(${target} PRIVATE pyhccl_aiv_host_kernels)
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${file_name} PREFIX "" SUFFIX ".o" LINK_DEPENDS ${exports}
                        LIBRARY_OUTPUT_DIRECTORY ${release} BUILD_WITH_INSTALL_RPATH ON)
  if(release STREQUAL "9.1-late")
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS ${target} LIBRARY DESTINATION ${AIV_MOCK_LIB_DIR})
  else()
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/../../../mock_home/lib64)
    install(TARGETS ${target} LIBRARY DESTINATION pyhccl_aiv/mock_releases/${release}/lib64)
  endif()
endfunction()

set(narrow_types AIV_COPYABLE_TYPES=HCCL_AIV_NARROW_TYPES)
set(all_types AIV_COPYABLE_TYPES=HCCL_AIV_ALL_TYPES)

set(combined AIV_KERNEL_LIST=HCCL_AIV_COMBINED_KERNELS ${narrow_types})
add_kernel_file(8.5 hccl_aiv_op_ascend910B ${combined} AIV_SYNC AIV_SYNC_CN)
add_kernel_file(9.0 hccl_aiv_op_ascend910B ${combined})
add_kernel_file(9.1-early-102 hccl_aiv_sync_op AIV_SYNC AIV_SYNC_RDMA)
add_kernel_file(9.1-early hccl_aiv_sync_op AIV_SYNC AIV_SYNC_RDMA)

# From 9.1 there is one file per list in the kernel table.
file(READ ${PROJECT_SOURCE_DIR}/third_party/hccl/aiv_kernels.h kernel_table)
string(REGEX MATCHALL "define HCCL_AIV_KERNELS_[a-z_]+" kernel_lists "${kernel_table}")
list(TRANSFORM kernel_lists REPLACE "define HCCL_AIV_KERNELS_" "" OUTPUT_VARIABLE ops)
foreach(op IN LISTS ops)
  set(kernels AIV_KERNEL_LIST=HCCL_AIV_KERNELS_${op})
  add_kernel_file(9.1-early-102 hccl_aiv_${op}_op ${kernels} ${narrow_types})
  add_kernel_file(9.1-early hccl_aiv_${op}_op ${kernels} ${all_types})
  add_kernel_file(9.1-late hccl_aiv_${op}_op ${kernels} ${all_types})
  if(op STREQUAL "broadcast")
    set(kernels AIV_KERNEL_LIST=HCCL_AIV_BROADCAST_KERNELS_9_2)
  endif()
  add_kernel_file(9.2 hccl_aiv_${op}_op ${kernels} ${all_types})
endforeach()
