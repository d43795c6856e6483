# Gives each bundle of this kit a target, with offramp.h on its include path: offramp::NAME if it was compiled with
# --library-name NAME, and otherwise offramp::bundle.
#
#     add_subdirectory(path/to/kit kit)
#     target_link_libraries(app PRIVATE offramp::faces offramp::signs)
#
# On its own it builds the examples: cmake -S . -B build && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(offramp_kit C)

function(offramp_import name library)
  add_library(offramp::${name} SHARED IMPORTED GLOBAL)
  set_target_properties(offramp::${name} PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_SOURCE_DIR}/${library}"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}")
endfunction()

set(names @LIBRARY_NAMES@)
foreach(name IN LISTS names)
  offramp_import(${name} lib${name}.so)
endforeach()
if("${names}" STREQUAL "")
  set(names bundle)
  offramp_import(bundle bundle/deploy_lib.so)
endif()

if(NOT CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  return()
endif()

find_package(Threads REQUIRED)
list(GET names 0 first)
foreach(example example detect)
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${example}.c")
    add_executable(${example} ${example}.c)
    target_link_libraries(${example} PRIVATE offramp::${first} Threads::Threads)
  endif()
endforeach()

list(LENGTH names count)
if(count GREATER 1)
  list(GET names 1 second)
  foreach(example two_models cascade)
    if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${example}.c")
      add_executable(${example} ${example}.c)
      target_compile_definitions(${example} PRIVATE FIRST=${first} SECOND=${second})
      target_link_libraries(${example} PRIVATE offramp::${first} offramp::${second})
    endif()
  endforeach()
endif()
