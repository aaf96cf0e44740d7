cmake_minimum_required(VERSION 3.21)
project(opencl_device LANGUAGES CXX)

if(NOT COMMAND oarlock_add_extension)
  find_package(oarlock REQUIRED)
endif()
find_package(OpenCL REQUIRED)

oarlock_add_extension(oarlock_opencl
  attention.cc inverse.cc linear.cc multiply.cc plugin.cc runtime.cc)
target_link_libraries(oarlock_opencl PRIVATE OpenCL::OpenCL)
