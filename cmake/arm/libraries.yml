# The libraries that the build for Arm takes from conda-forge's linux-aarch64. tools/arm.py adds the rest.
channels:
  - conda-forge
dependencies:
  - fmt=12
  - libprotobuf=6.33.5
