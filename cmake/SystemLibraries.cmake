# Defines the target hotops::<name> for a library of the system, or stops with its install command.
include_guard(GLOBAL)

function(hotops_system_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;LIBRARY;DEBIAN;CONDA" "")
  find_path(HOTOPS_${name}_INCLUDE_DIR ${arg_HEADER} HINTS ENV CONDA_PREFIX PATH_SUFFIXES include)
  if(arg_LIBRARY)
    # The static archive comes first, so that the extension needs nothing at run time.
    find_library(HOTOPS_${name}_LIBRARY NAMES lib${arg_LIBRARY}.a ${arg_LIBRARY}
                 HINTS ENV CONDA_PREFIX PATH_SUFFIXES lib)
  endif()
  if(NOT HOTOPS_${name}_INCLUDE_DIR OR (arg_LIBRARY AND NOT HOTOPS_${name}_LIBRARY))
    message(FATAL_ERROR "hotops needs ${name}. Install it with one of:\n"
                        "  sudo apt-get install ${arg_DEBIAN}\n"
                        "  conda install -c conda-forge ${arg_CONDA}\n")
  endif()
  add_library(hotops::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(hotops::${name} INTERFACE ${HOTOPS_${name}_INCLUDE_DIR})
  target_link_libraries(hotops::${name} INTERFACE ${HOTOPS_${name}_LIBRARY})
endfunction()

find_package(Threads REQUIRED)
hotops_system_library(xxhash HEADER xxhash.h LIBRARY xxhash DEBIAN libxxhash-dev CONDA xxhash)
hotops_system_library(utf8proc HEADER utf8proc.h LIBRARY utf8proc
                      DEBIAN libutf8proc-dev CONDA libutf8proc)
hotops_system_library(pcre2 HEADER pcre2.h LIBRARY pcre2-8 DEBIAN libpcre2-dev CONDA pcre2)
hotops_system_library(json HEADER nlohmann/json.hpp DEBIAN nlohmann-json3-dev CONDA nlohmann_json)
