# The homes of the other CANN releases. Each has a libacl_rt.so that defines only the release's functions and
# forwards them to the one runtime. It does not link that runtime, since dlsym would then find all the functions.
set(functions_header ${PROJECT_SOURCE_DIR}/third_party/acl/functions.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${functions_header})
file(READ ${functions_header} header)
string(REPLACE "\\\n" "" header "${header}")
set(declaration_pattern "X\\(([^,]+), ([A-Za-z]+), \\(([^)]*)\\)\\)")
string(REGEX MATCHALL "${declaration_pattern}" declarations "${header}")

function(install_version_info home version)
  file(CONFIGURE OUTPUT ${version}/version.info CONTENT "Version=${version}\nversion_dir=cann\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${version}/version.info DESTINATION ${home}/share/info/hcomm)
endfunction()

# `version` is the text of version.info and `version_number` the runtime's aclsysGetVersionNum. The remaining
# arguments are the functions that the release lacks.
function(add_release name version version_number)
  set(forwarders "")
  foreach(declaration IN LISTS declarations)
    string(REGEX MATCH "${declaration_pattern}" declaration "${declaration}")
    set(signature "${CMAKE_MATCH_1}, ${CMAKE_MATCH_2}, (${CMAKE_MATCH_3})")
    if(NOT CMAKE_MATCH_2 IN_LIST ARGN AND NOT CMAKE_MATCH_2 STREQUAL aclsysGetVersionNum)
      string(REGEX REPLACE "^void$|[^,]* " "" arguments "${CMAKE_MATCH_3}")
      string(APPEND forwarders "FORWARD(${signature}, (${arguments}))\n")
    endif()
  endforeach()
  file(CONFIGURE OUTPUT ${name}/forwarders.inc CONTENT "${forwarders}")

  set(target acl_rt_${name})
  add_library(${target} SHARED forwarding.cpp)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
  target_compile_definitions(${target} PRIVATE AIV_RUNTIME_VERSION=${version_number})
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME acl_rt NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY ${name})
  install(TARGETS ${target} DESTINATION pyhccl_aiv/mock_releases/${name}/lib64)
  install_version_info(pyhccl_aiv/mock_releases/${name} ${version})
endfunction()

set(parameter_functions aclrtFunctionGetParamCount aclrtFunctionGetParamInfo)
add_release(8.5 8.5.0 80500000 ${parameter_functions} aclrtCacheLastTaskExtendInfo)
add_release(9.0 9.0.0 90000000 ${parameter_functions} aclrtCacheLastTaskExtendInfo)
add_release(9.1-early-102 9.0.0 90100000 ${parameter_functions}) # The 9.1.0 betas of hcomm say 9.0.0.
add_release(9.1-early 9.1.0 90100000)
add_release(9.2 9.2.0 90200000)
install_version_info(${mock_home} 9.1.0)
