include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/oarlock)
install(TARGETS oarlock EXPORT oarlock-targets)
install(DIRECTORY include/oarlock TYPE INCLUDE)
install(EXPORT oarlock-targets NAMESPACE oarlock:: DESTINATION ${package_dir})
write_basic_package_version_file(oarlock-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/oarlock-config.cmake cmake/Extension.cmake
        ${PROJECT_BINARY_DIR}/oarlock-config-version.cmake DESTINATION ${package_dir})
