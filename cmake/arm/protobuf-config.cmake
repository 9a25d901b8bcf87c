# Arm's libraries, and the host's protoc.
include(${TILEFUSE_ARM_LIBRARIES}/lib/cmake/protobuf/protobuf-config.cmake)
set_target_properties(protobuf::protoc PROPERTIES IMPORTED_LOCATION_RELEASE ${TILEFUSE_ARM_TOOLS}/bin/protoc)
