# Writes FILES into OUTPUT as a table of names and texts. HEADER declares its rows' TYPE, and
# the table's name is that type's plural. A row has the file's name, or its path under the first of
# ROOTS that holds it.
set(rows "")
foreach(path ${FILES})
  get_filename_component(name ${path} NAME)
  foreach(root ${ROOTS})
    file(RELATIVE_PATH name ${root} ${path})
    if(NOT name MATCHES "^[.][.]")
      break()
    endif()
  endforeach()
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND rows "{\"${name}\", \"${bytes}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"${HEADER}\"
const ${TYPE} ${TYPE}s[] = {\n${rows}{NULL, NULL}};\n")
