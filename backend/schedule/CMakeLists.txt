add_library(tilefuse_schedule OBJECT axis_order.cc inlining.cc offload.cc placement.cc scheduler.cc slots.cc weights.cc)
target_link_libraries(tilefuse_schedule PUBLIC tilefuse_runtime PRIVATE ${XXHASH_LIBRARY})
precompile_headers(tilefuse_schedule ir)
