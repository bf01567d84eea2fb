# The installed package: sources and CMake files, the same on every architecture.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/fakequant)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fakequantConfigVersion.cmake
  COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)

install(TARGETS fakequant EXPORT fakequantTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT fakequantTargets NAMESPACE fakequant:: DESTINATION ${package_dir})
install(FILES cmake/fakequantConfig.cmake cmake/compiled.cmake
  ${PROJECT_BINARY_DIR}/fakequantConfigVersion.cmake DESTINATION ${package_dir})
install(DIRECTORY include/fakequant DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(fakequant_is_top_level)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME fakequant-${PROJECT_VERSION})
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\.git/" "${PROJECT_SOURCE_DIR}/build/" "${PROJECT_BINARY_DIR}/")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
