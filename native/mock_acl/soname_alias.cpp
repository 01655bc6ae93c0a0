// Empty on purpose: see acl_rt_alias in CMakeLists.txt.
