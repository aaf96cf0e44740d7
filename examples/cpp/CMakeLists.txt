cmake_minimum_required(VERSION 3.21)
project(oarlock_examples LANGUAGES CXX)

# Oarlock from its sources, given -DOARLOCK_SOURCE=path, or else an installed one.
if(OARLOCK_SOURCE)
  add_subdirectory(${OARLOCK_SOURCE} oarlock)
elseif(NOT TARGET oarlock::oarlock)
  find_package(oarlock REQUIRED)
endif()

foreach(name attention extension tour)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE oarlock::oarlock)
endforeach()

oarlock_add_extension(leaky_relu ../custom_op/leaky_relu.cc)
