# Writes FILES into OUTPUT as the table kiln_cuda_files.
set(rows "")
foreach(path ${FILES})
  get_filename_component(name ${path} NAME)
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND rows "{\"${name}\", \"${bytes}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/kernel.h\"
const kiln_cuda_file kiln_cuda_files[] = {\n${rows}{NULL, NULL}};\n")
