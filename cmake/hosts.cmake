# The libraries that other programs load. They see only the public headers, and lie beside libkiln.
file(GLOB host_sources CONFIGURE_DEPENDS hosts/shared/*.c)
add_library(host_support OBJECT ${host_sources})
target_link_libraries(host_support PUBLIC kiln ${system_libraries})
if(SKBUILD)
  set(library_folder tensorkiln)
else()
  set(library_folder ${CMAKE_INSTALL_LIBDIR})
endif()

file(GLOB provider_sources CONFIGURE_DEPENDS hosts/onnxruntime/*.c)
add_library(kiln_onnxruntime MODULE ${provider_sources})
target_link_libraries(kiln_onnxruntime PRIVATE host_support)
set_target_properties(kiln_onnxruntime PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS kiln_onnxruntime DESTINATION ${library_folder})
# Whatever builds the command goes on to install, or to use the Python package, and so needs them.
add_dependencies(kiln_command kiln_onnxruntime)

# Triton finds a back end by its name, so the second one serves configurations made for TensorRT.
file(GLOB triton_sources CONFIGURE_DEPENDS hosts/triton/*.c)
add_library(triton_objects OBJECT ${triton_sources})
target_link_libraries(triton_objects PRIVATE kiln)
foreach(name kiln tensorrt)
  add_library(triton_${name} MODULE)
  target_link_libraries(triton_${name} PRIVATE triton_objects host_support)
  set_target_properties(triton_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY kiln-backends/${name} INSTALL_RPATH $ORIGIN/../..)
  install(TARGETS triton_${name} DESTINATION ${library_folder}/kiln-backends/${name})
  add_dependencies(kiln_command triton_${name})
endforeach()
