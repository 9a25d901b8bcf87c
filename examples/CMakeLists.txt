# Built as C++20, which is all that the public headers may ask of a program.
add_executable(run_model run_model.cc)
set_target_properties(run_model PROPERTIES CXX_STANDARD 20)
target_link_libraries(run_model PRIVATE tilefuse::compiler)
