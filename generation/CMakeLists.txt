add_library(tilefuse_generation OBJECT advancer.cc block_pool.cc drafts.cc engine.cc isolation.cc paged_model.cc sampler.cc)
target_link_libraries(tilefuse_generation PUBLIC tilefuse_runtime)
# Only for the pragma that has a loop vectorized: no OpenMP runtime is used.
set_source_files_properties(sampler.cc PROPERTIES COMPILE_OPTIONS -fopenmp-simd)
