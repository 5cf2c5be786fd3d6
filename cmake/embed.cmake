# Writes FILES into OUTPUT as a table of names and texts. HEADER declares its rows' TYPE, and
# the table's name is that type's plural.
set(rows "")
foreach(path ${FILES})
  get_filename_component(name ${path} NAME)
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND rows "{\"${name}\", \"${bytes}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"${HEADER}\"
const ${TYPE} ${TYPE}s[] = {\n${rows}{NULL, NULL}};\n")
