# find_package(oarlock), from the Python package: it has the headers, and no library to link.
include(${CMAKE_CURRENT_LIST_DIR}/Extension.cmake)
_oarlock_use_headers("${CMAKE_CURRENT_LIST_DIR}/../include")

# It runs once the calling folder has declared its targets.
function(_oarlock_refuse_linking folder)
  get_property(targets DIRECTORY "${folder}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(own ${target} LINK_LIBRARIES)
    get_target_property(passed_on ${target} INTERFACE_LINK_LIBRARIES)
    if("${own};${passed_on}" MATCHES "oarlock::oarlock($|[;>])" AND NOT TARGET oarlock::oarlock)
      message(FATAL_ERROR
        "${target} links oarlock::oarlock, but find_package(oarlock) found the Python package, "
        "which has only the headers and oarlock_add_extension. For the C++ library, run "
        "`cmake --install` on Oarlock's source and set CMAKE_PREFIX_PATH, or use add_subdirectory.")
    endif()
  endforeach()
  get_property(inner_folders DIRECTORY "${folder}" PROPERTY SUBDIRECTORIES)
  foreach(inner IN LISTS inner_folders)
    _oarlock_refuse_linking("${inner}")
  endforeach()
endfunction()
cmake_language(DEFER CALL _oarlock_refuse_linking "${CMAKE_CURRENT_SOURCE_DIR}")
