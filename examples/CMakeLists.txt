# This folder is also a project of its own, which builds against an installed tilefuse.
cmake_minimum_required(VERSION 3.25)
project(tilefuse_examples LANGUAGES CXX)
# All that the public headers may ask of a program.
set(CMAKE_CXX_STANDARD 20)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tilefuse 0.1 REQUIRED)

  enable_language(C)
  add_executable(run_model_in_c run_model.c)
  target_link_libraries(run_model_in_c PRIVATE tilefuse::compiler)
endif()

foreach(example captured_all_reduce generate run_model)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE tilefuse::compiler)
endforeach()

add_executable(run_plan run_plan.cc)
target_link_libraries(run_plan PRIVATE tilefuse::runtime)

add_library(gate_plugin MODULE gate_plugin.cc)
target_link_libraries(gate_plugin PRIVATE tilefuse::runtime)

# It needs nothing of tilefuse to build, and ONNX Runtime 1.24 or later.
if(TILEFUSE_WITH_ORT)
  add_executable(onnxruntime_host onnxruntime_host.cc)
  target_link_libraries(onnxruntime_host PRIVATE onnxruntime_library)
endif()
