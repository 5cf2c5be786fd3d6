add_executable(api_scenarios EXCLUDE_FROM_ALL tests/api/scenarios.c tests/api/subject.c)
target_include_directories(api_scenarios PRIVATE src)
target_link_libraries(api_scenarios PRIVATE kiln_static Threads::Threads m ${CMAKE_DL_LIBS})
add_dependencies(test_programs api_scenarios)
