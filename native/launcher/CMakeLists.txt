add_library(aiv_launcher STATIC acl.cpp arguments.cpp binary_file.cpp kernel_table.cpp launcher.cpp
            packed_arguments.cpp planner.cpp registry.cpp)
target_link_libraries(aiv_launcher PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
