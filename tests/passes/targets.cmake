add_executable(passes_probe EXCLUDE_FROM_ALL tests/passes/probe.c)
target_include_directories(passes_probe PRIVATE src)
target_link_libraries(passes_probe PRIVATE kiln_static ${system_libraries})
add_dependencies(test_programs passes_probe)
