add_library(tilefuse_generation OBJECT advancer.cc block_pool.cc drafts.cc engine.cc isolation.cc paged_model.cc sampler.cc)
target_link_libraries(tilefuse_generation PUBLIC tilefuse_runtime)
precompile_headers(tilefuse_generation ir)
