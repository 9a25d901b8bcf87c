# Built as C++20, which is all that the public headers may ask of a program.
foreach(example captured_all_reduce generate run_model)
  add_executable(${example} ${example}.cc)
  set_target_properties(${example} PROPERTIES CXX_STANDARD 20)
  target_link_libraries(${example} PRIVATE tilefuse::compiler)
endforeach()
