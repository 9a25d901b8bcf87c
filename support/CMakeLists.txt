add_library(tilefuse_support OBJECT address_space.cc atomic_file.cc error.cc files.cc forks.cc free_memory.cc launcher.cc mapped_files.cc memory.cc text.cc)
target_include_directories(tilefuse_support PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilefuse_support PUBLIC fmt::fmt)
