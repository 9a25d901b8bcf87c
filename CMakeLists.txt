cmake_minimum_required(VERSION 3.25)

# The vector kernels ask for -O3 themselves; elsewhere it only slows the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of a release build")

project(tilefuse VERSION 0.1.0 LANGUAGES CXX)

option(TILEFUSE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TILEFUSE_WITH_MPI "Build the module for ranks under mpirun" ON)
option(TILEFUSE_WITH_PYTHON "Build the Python package" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Results must not depend on which products and sums the compiler chooses to contract.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
add_link_options(LINKER:--as-needed)

# Protocol Buffers' headers add a field under ThreadSanitizer, which its prebuilt library does not have.
set(TILEFUSE_PROTOBUF_OPTIONS "" CACHE STRING "Compiler options for the files that include Protocol Buffers")

find_package(CLI11 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX CONFIG REQUIRED)
find_package(TBB CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_library(ZIP_LIBRARY zip REQUIRED)

add_subdirectory(support)
add_subdirectory(ir)
add_subdirectory(frontend)
add_subdirectory(passes)
add_subdirectory(runtime)
add_subdirectory(generation)
add_subdirectory(backend/schedule)
add_subdirectory(backend/cpu)
if(TILEFUSE_WITH_MPI)
  add_subdirectory(backend/mpi)
endif()
add_subdirectory(api)
add_subdirectory(cli)
if(TILEFUSE_WITH_PYTHON)
  add_subdirectory(python)
endif()
if(TILEFUSE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
