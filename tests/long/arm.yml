# The compiler for the tests on Arm. Highway builds its dot products only with GCC 13.2 or later.
channels:
  - conda-forge
dependencies:
  - gxx_linux-aarch64=14
