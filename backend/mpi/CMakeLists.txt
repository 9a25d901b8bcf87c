# Loaded on demand, so that only those who run under mpirun need MPI.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

add_library(tilefuse_mpi MODULE library.cc shared_channels.cc transport.cc)
target_include_directories(tilefuse_mpi PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(tilefuse_mpi PRIVATE MPI::MPI_CXX)
set_target_properties(tilefuse_mpi PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS tilefuse_mpi DESTINATION lib)
add_dependencies(tilefuse_api_runtime tilefuse_mpi)
