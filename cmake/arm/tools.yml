# What runs on the host to build for Arm. The version of protoc is that of libraries.yml.
channels:
  - conda-forge
dependencies:
  - gxx_linux-aarch64=14
  - libprotobuf=6.33.5
