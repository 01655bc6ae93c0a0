find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_native MODULE WITH_SOABI ${sources})
target_link_libraries(_native PRIVATE pybind11::headers Python::NumPy aiv_communicator aiv_launcher aiv_moe)
# As one translation unit it compiles pybind11 once, and so builds five times faster.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _native DESTINATION pyhccl_aiv)
if(AIV_SANITIZE OR AIV_QUICK_BUILD)
  target_compile_options(_native PRIVATE -O0) # Optimising instrumented pybind11 takes minutes.
else()
  # A small call crosses a dozen files, and inlining between them makes it about 5% faster.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT has_lto)
  set_target_properties(_native aiv_communicator aiv_launcher PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${has_lto})
endif()
