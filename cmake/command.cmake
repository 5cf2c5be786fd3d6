# The kiln command, which sees only the public headers.
file(GLOB command_sources CONFIGURE_DEPENDS cli/*.c cli/doctor/*.c cli/exec/*.c cli/${system}/*.c)
add_executable(kiln_command ${command_sources})
target_include_directories(kiln_command PRIVATE cli)
target_link_libraries(kiln_command PRIVATE kiln ${system_libraries})
set_target_properties(kiln_command PROPERTIES OUTPUT_NAME kiln)
set(page_files page.html layout.js graph.js data.js page.js)
list(TRANSFORM page_files PREPEND ${PROJECT_SOURCE_DIR}/cli/page/)
add_custom_command(OUTPUT page_files.c
  COMMAND ${CMAKE_COMMAND} "-DFILES=${page_files}" -DOUTPUT=page_files.c
          -DHEADER=page.h -DTYPE=cli_page_file -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${page_files} cmake/embed.cmake VERBATIM)
target_sources(kiln_command PRIVATE ${PROJECT_BINARY_DIR}/page_files.c)
add_custom_command(OUTPUT probe_files.c
  COMMAND ${CMAKE_COMMAND} -DFILES=${PROJECT_SOURCE_DIR}/cli/doctor/probe.py -DOUTPUT=probe_files.c
          -DHEADER=doctor/probe.h -DTYPE=cli_probe_file -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS cli/doctor/probe.py cmake/embed.cmake VERBATIM)
target_sources(kiln_command PRIVATE ${PROJECT_BINARY_DIR}/probe_files.c)
if(WIN32)
  enable_language(RC)
  target_sources(kiln_command PRIVATE cli/windows/kiln.rc)
  target_link_libraries(kiln_command PRIVATE setupapi version)
  set_target_properties(kiln_command PROPERTIES PDB_NAME kiln_command) # the DLL has kiln.pdb
endif()

# What `kiln sdk` writes.
file(GLOB_RECURSE sdk_files CONFIGURE_DEPENDS hosts/tensorrt/* include/kiln/*.h)
add_custom_command(OUTPUT sdk_files.c
  COMMAND ${CMAKE_COMMAND} "-DFILES=${sdk_files}" -DOUTPUT=sdk_files.c -DHEADER=sdk.h
          -DTYPE=cli_sdk_file "-DROOTS=${PROJECT_SOURCE_DIR}/hosts/tensorrt;${PROJECT_SOURCE_DIR}"
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${sdk_files} cmake/embed.cmake VERBATIM)
target_sources(kiln_command PRIVATE ${PROJECT_BINARY_DIR}/sdk_files.c)
