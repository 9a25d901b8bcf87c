# Builds for 64-bit Arm on another machine, with what tools/arm.py installs.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)

cmake_path(SET TILEFUSE_ARM_TOOLS NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../build/arm-tools)
cmake_path(REPLACE_FILENAME TILEFUSE_ARM_TOOLS arm-libraries OUTPUT_VARIABLE TILEFUSE_ARM_LIBRARIES)
cmake_path(REPLACE_FILENAME TILEFUSE_ARM_TOOLS arm-debian OUTPUT_VARIABLE TILEFUSE_ARM_DEBIAN)

set(CMAKE_CXX_COMPILER ${TILEFUSE_ARM_TOOLS}/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L ${TILEFUSE_ARM_TOOLS}/aarch64-conda-linux-gnu/sysroot)

set(CMAKE_FIND_ROOT_PATH ${TILEFUSE_ARM_LIBRARIES} ${TILEFUSE_ARM_DEBIAN})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
foreach(package hwy ONNX Protobuf)
  set(${package}_DIR ${CMAKE_CURRENT_LIST_DIR})
endforeach()
# Where conda's compiler for this machine would look by itself.
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${TILEFUSE_ARM_LIBRARIES}/include ${TILEFUSE_ARM_DEBIAN}/usr/include)

# Unlike a RUNPATH, an RPATH also serves the libraries that these libraries need.
string(JOIN : folders ${TILEFUSE_ARM_LIBRARIES}/lib
  ${TILEFUSE_ARM_DEBIAN}/lib/${CMAKE_LIBRARY_ARCHITECTURE} ${TILEFUSE_ARM_DEBIAN}/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
foreach(kind EXE MODULE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-Wl,--disable-new-dtags,-rpath,${folders},-rpath-link,${folders}")
endforeach()
