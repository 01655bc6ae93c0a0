file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(aiv_communicator STATIC ${sources})
target_link_libraries(aiv_communicator PUBLIC aiv_launcher aiv_reduction Threads::Threads)
