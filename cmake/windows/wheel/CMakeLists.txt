# The compiled part of the cross-built wheel, taken from what `make windows` has built in BUILT.
cmake_minimum_required(VERSION 3.18)
project(kiln_wheel NONE)
install(FILES ${BUILT}/kiln.dll ${BUILT}/kiln.exe ${BUILT}/kiln.lib DESTINATION tensorkiln)
