# Installs the core as a package for find_package(hotops).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hotops)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/hotops)

set_target_properties(hotops_core PROPERTIES EXPORT_NAME core)
install(TARGETS hotops_core EXPORT hotops ARCHIVE COMPONENT core INCLUDES DESTINATION ${header_dir})
install(DIRECTORY csrc/core DESTINATION ${header_dir} COMPONENT core FILES_MATCHING PATTERN "*.h")
install(EXPORT hotops NAMESPACE hotops:: FILE Targets.cmake DESTINATION ${package_dir} COMPONENT core)

configure_file(cmake/hotops-config.cmake.in package/hotops-config.cmake @ONLY)
write_basic_package_version_file(package/hotops-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/hotops-config.cmake
              ${PROJECT_BINARY_DIR}/package/hotops-config-version.cmake cmake/SystemLibraries.cmake
        DESTINATION ${package_dir} COMPONENT core)
