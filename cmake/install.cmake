# `cmake --install`, and the part of the wheel that is compiled.
if(SKBUILD)
  set_target_properties(kiln_command PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS kiln kiln_command DESTINATION tensorkiln)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)

# Paths are relative to one another, so that the installed tree can move.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set_target_properties(kiln_command PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})

install(TARGETS kiln_command)
install(TARGETS kiln EXPORT kiln INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/kiln TYPE INCLUDE)
install(EXPORT kiln NAMESPACE kiln:: FILE kiln-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kiln-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kiln-config-version.cmake DESTINATION ${package_dir})

# A static library would there serve only the compiler that made it.
if(WIN32)
  install(FILES LICENSE DESTINATION .)
  include(cmake/windows/sdk.cmake)
  set(CPACK_GENERATOR ZIP)
  set(CPACK_PACKAGE_FILE_NAME tensorkiln-${PROJECT_VERSION}-win_amd64)
  include(CPack)
  return()
endif()

install(TARGETS kiln_static EXPORT kiln INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
configure_file(cmake/kiln.pc.in kiln.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
