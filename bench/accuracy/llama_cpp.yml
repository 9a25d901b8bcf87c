# llama.cpp's own tools, for the importance matrix and the quantizer. Nothing is timed on this build.
channels:
  - conda-forge
dependencies:
  - llama.cpp=9222=cpu*
