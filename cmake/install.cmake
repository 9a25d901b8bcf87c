include(CMakePackageConfigHelpers)

# The libraries are shared and their headers include no others, so the targets are the whole package.
install(EXPORT tilefuse NAMESPACE tilefuse:: FILE tilefuse-config.cmake DESTINATION lib/cmake/tilefuse)
write_basic_package_version_file(tilefuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilefuse-config-version.cmake DESTINATION lib/cmake/tilefuse)
install(DIRECTORY include/tilefuse DESTINATION include)

set(TILEFUSE_BUNDLE_WITH "" CACHE FILEPATH "The Python of environment.yml, to make what is installed self-contained")
if(TILEFUSE_BUNDLE_WITH)
  install(CODE "execute_process(
    COMMAND [[${TILEFUSE_BUNDLE_WITH}]] -I [[${PROJECT_SOURCE_DIR}/tools/bundle.py]] \${CMAKE_INSTALL_PREFIX}
    COMMAND_ERROR_IS_FATAL ANY)")
endif()
