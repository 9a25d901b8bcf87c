find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/tilefuse)

nanobind_add_module(tilefuse_python STABLE_ABI NB_DOMAIN tilefuse NB_SUPPRESS_WARNINGS NOSTRIP
  native/communicator.cc
  native/generator.cc
  native/gpu_memory.cc
  native/module.cc
  native/plan.cc
  native/session.cc
)
target_include_directories(tilefuse_python PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(tilefuse_python PRIVATE tilefuse::compiler)
set_target_properties(tilefuse_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})

# In a wheel, the package's folder is also the prefix that all else is installed under.
if(SKBUILD)
  set_target_properties(tilefuse_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  install(TARGETS tilefuse_python DESTINATION .)
endif()

# The checkout's libraries need the environment's libstdc++ and TBB, which a wheel has bundled. ONNX Runtime or
# OpenVINO would load older ones in their place if it were imported first.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/python/sitecustomize.py
     CONTENT "import ctypes\n\nctypes.CDLL('libstdc++.so.6')\nctypes.CDLL('libtbb.so.12')\n")

# Links, so that an edit needs no build.
file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tilefuse CONFIGURE_DEPENDS
     tilefuse/*.py tilefuse/*.pyi tilefuse/*.typed tilefuse/*.html tilefuse/*.js tilefuse/*.css)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tilefuse/${source} ${package}/${source} SYMBOLIC)
endforeach()
foreach(folder bin lib)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/${folder} ${package}/${folder} SYMBOLIC)
endforeach()
