# Installs the attention library, for find_package(octavo) and the targets octavo::attention
# (C++) and octavo::c.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/octavo)
install(TARGETS octavo_core octavo_device octavo_attention EXPORT octavo-targets)
install(TARGETS octavo_c EXPORT octavo-c-targets)
install(DIRECTORY include/octavo DESTINATION include)
install(EXPORT octavo-targets NAMESPACE octavo:: DESTINATION ${package_dir})
install(EXPORT octavo-c-targets NAMESPACE octavo:: DESTINATION ${package_dir})

configure_file(cmake/octavo-config.cmake.in octavo-config.cmake @ONLY)
write_basic_package_version_file(octavo-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/octavo-config.cmake
              ${PROJECT_BINARY_DIR}/octavo-config-version.cmake
        DESTINATION ${package_dir})
