# Embeds the CUDA sources for NVRTC, and lists the kernel families.
file(GLOB kernel_files CONFIGURE_DEPENDS src/cuda/kernels/*.cu src/cuda/kernels/*.cuh)
file(GLOB family_files CONFIGURE_DEPENDS src/cuda/families/*.c)

set(declarations "")
set(families "")
foreach(path ${family_files})
  get_filename_component(name ${path} NAME_WE)
  string(APPEND declarations "extern const kiln_cuda_family kiln_cuda_${name};\n")
  string(APPEND families "&kiln_cuda_${name}, ")
endforeach()
file(CONFIGURE OUTPUT cuda_families.c CONTENT "#include \"cuda/kernel.h\"
${declarations}const kiln_cuda_family *const kiln_cuda_families[] = {${families}NULL};\n")

add_custom_command(OUTPUT cuda_files.c
  COMMAND ${CMAKE_COMMAND} "-DFILES=${kernel_files}" -DOUTPUT=cuda_files.c
          -DHEADER=cuda/kernel.h -DTYPE=kiln_cuda_file -DIS_CODE=ON
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_files} cmake/embed.cmake VERBATIM)
target_sources(kiln_objects PRIVATE
  ${PROJECT_BINARY_DIR}/cuda_families.c ${PROJECT_BINARY_DIR}/cuda_files.c)
