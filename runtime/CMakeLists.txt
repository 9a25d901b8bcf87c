# The generated code is a target of its own, so that it is held to no warnings of ours.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)
add_library(tilefuse_plan_schema OBJECT plan.proto)
protobuf_generate(TARGET tilefuse_plan_schema IMPORT_DIRS ${PROJECT_SOURCE_DIR} PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated)
target_include_directories(tilefuse_plan_schema SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
target_compile_options(tilefuse_plan_schema PRIVATE -w -O1 ${TILEFUSE_PROTOBUF_OPTIONS})
target_link_libraries(tilefuse_plan_schema PUBLIC protobuf::libprotobuf)

add_library(tilefuse_runtime OBJECT
  accelerator.cc
  communicator.cc
  declared_states.cc
  local_ranks.cc
  model_metadata.cc
  modules.cc
  mpi_loader.cc
  plan.cc
  plan_builder.cc
  plan_file.cc
  plan_metadata.cc
  seeds.cc
  session.cc
  stream.cc
  thread_transport.cc
  weight_reader.cc
)
target_link_libraries(tilefuse_runtime PUBLIC tilefuse_ir PRIVATE tilefuse_plan_schema ${XXHASH_LIBRARY} ${CMAKE_DL_LIBS} Threads::Threads)
set_source_files_properties(model_metadata.cc plan_metadata.cc PROPERTIES COMPILE_OPTIONS "${TILEFUSE_PROTOBUF_OPTIONS}")
precompile_headers(tilefuse_runtime ir)
