add_library(tilefuse_support OBJECT error.cc files.cc forks.cc memory.cc text.cc)
target_include_directories(tilefuse_support PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilefuse_support PUBLIC fmt::fmt)
