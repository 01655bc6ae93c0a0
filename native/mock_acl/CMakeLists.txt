set(mock_soname pyhccl_aiv_mock_acl)

file(GLOB sources CONFIGURE_DEPENDS api/*.cpp base/*.cpp execution/*.cpp memory/*.cpp)
add_library(acl_rt SHARED ${sources})
target_link_libraries(acl_rt PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# As one unit it builds in a third of the time, and the hot path inlines across files.
set_target_properties(acl_rt PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# The file has CANN's name but not its SONAME, so the loader never confuses the two. It cannot be unloaded,
# since its thread and its fork handlers outlive any user.
set_target_properties(acl_rt PROPERTIES NO_SONAME ON LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(acl_rt PRIVATE LINKER:-soname,lib${mock_soname}.so LINKER:-z,nodelete LINKER:-Bsymbolic
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND CMAKE_LIBRARY_ARCHITECTURE MATCHES gnu)
  # Saves each ACL call a call into the loader. glibc reserves enough static TLS for our few bytes.
  # Arm's default model is already fast.
  target_compile_options(acl_rt PRIVATE -ftls-model=initial-exec)
endif()

# A program linked with -lacl_rt asks the loader for the SONAME. A wheel cannot hold a symbolic link, and a copy
# would be a second runtime, so the file of that name is an empty filter that loads libacl_rt.so from beside it.
add_library(acl_rt_alias SHARED soname_alias.cpp)
set_target_properties(acl_rt_alias PROPERTIES OUTPUT_NAME ${mock_soname} INSTALL_RPATH $ORIGIN)
target_link_options(acl_rt_alias PRIVATE LINKER:--filter=libacl_rt.so LINKER:--disable-new-dtags)

install(TARGETS acl_rt acl_rt_alias DESTINATION ${AIV_MOCK_LIB_DIR})
get_filename_component(mock_home ${AIV_MOCK_LIB_DIR} DIRECTORY)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/third_party/acl DESTINATION ${mock_home}/include)
install(FILES control.h kernel_abi.h DESTINATION ${mock_home}/include/mock_acl)

add_subdirectory(releases)
