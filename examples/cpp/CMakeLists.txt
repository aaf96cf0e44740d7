cmake_minimum_required(VERSION 3.21)
project(oarlock_example LANGUAGES CXX)

if(NOT TARGET oarlock::oarlock)
  find_package(oarlock REQUIRED)
endif()

add_executable(attention_example attention.cc)
target_link_libraries(attention_example PRIVATE oarlock::oarlock)
