# The kiln command, which sees only the public headers.
file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(kiln_command ${command_sources})
target_include_directories(kiln_command PRIVATE cli)
target_link_libraries(kiln_command PRIVATE kiln m ${CMAKE_DL_LIBS})
set_target_properties(kiln_command PROPERTIES OUTPUT_NAME kiln)
set_source_files_properties(cli/page.c PROPERTIES
  OBJECT_DEPENDS "${PROJECT_SOURCE_DIR}/cli/page/page.html;${PROJECT_SOURCE_DIR}/cli/page/page.js")
set_source_files_properties(cli/doctor/survey.c PROPERTIES
  OBJECT_DEPENDS "${PROJECT_SOURCE_DIR}/cli/doctor/probe.py")
