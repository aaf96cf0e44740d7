# Each source ops/NAME.cc has a function define_NAME, and this list calls them all.
file(GLOB operators CONFIGURE_DEPENDS ops/*.cc)
foreach(source IN LISTS operators)
  get_filename_component(name ${source} NAME_WE)
  string(APPEND calls "  void define_${name}(Builtins&);\n  define_${name}(ops);\n")
endforeach()
file(CONFIGURE OUTPUT operators.cc CONTENT
     "namespace oarlock {\nclass Builtins;\nvoid define_all(Builtins& ops) {\n${calls}}\n}\n")
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/operators.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.cc check/*.cc core/*.cc ops/*.cc plugins/*.cc)
add_library(oarlock ${sources} ${CMAKE_CURRENT_BINARY_DIR}/operators.cc)
add_library(oarlock::oarlock ALIAS oarlock)

find_package(Threads REQUIRED)
oarlock_set_options(oarlock)
oarlock_merge_sources(oarlock)
target_link_libraries(oarlock PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(oarlock INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(oarlock PRIVATE OARLOCK_BUILDING OARLOCK_VERSION="${PROJECT_VERSION}")
if(BUILD_SHARED_LIBS)
  target_compile_definitions(oarlock PUBLIC OARLOCK_SHARED)
  set_target_properties(oarlock PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  # The linkers of Windows and macOS refuse undefined symbols unasked.
  if(NOT WIN32 AND NOT APPLE)
    target_link_options(oarlock PRIVATE
      LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  endif()
endif()

add_subdirectory(backends/cpu)
