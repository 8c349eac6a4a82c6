# Most of a file's compile time goes to headers: 15 s for torch's, 4 s for CUDA's and 3 s for the
# JSON library's. A unity build pays that once for a group of files, whose file-local names must
# therefore differ. Without it, a change to one file recompiles only that file.
option(HOTOPS_UNITY_BUILD "Compile groups of files as one: faster from scratch" ON)

# Compiles the target's sources whose paths match `pattern` as one unit. CUDA needs CMake 3.31.
function(hotops_unity_group target group pattern)
  if(NOT HOTOPS_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "${pattern}")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endfunction()
