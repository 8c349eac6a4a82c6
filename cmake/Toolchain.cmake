# Enables C++, or stops with the command that installs a compiler.
include(CheckLanguage)
string(CONCAT get_compiler "Install one with one of:\n"
                           "  sudo apt-get install g++\n"
                           "  conda install -c conda-forge cxx-compiler\n")
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "hotops found no C++ compiler that works. ${get_compiler}")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "hotops needs a C++20 compiler, such as GCC 11 or newer, and found GCC "
                      "${CMAKE_CXX_COMPILER_VERSION}. Point CXX at another. ${get_compiler}")
endif()
