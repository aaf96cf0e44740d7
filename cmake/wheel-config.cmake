# find_package(oarlock), from the Python package: it has the headers, and no library to link.
include(${CMAKE_CURRENT_LIST_DIR}/Extension.cmake)
_oarlock_use_headers("${CMAKE_CURRENT_LIST_DIR}/../include")
