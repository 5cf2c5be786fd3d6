if(TARGET host_support)
  add_library(cudart_double MODULE EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/cudart_double.c)
  target_link_libraries(cudart_double PRIVATE host_support)
endif()
