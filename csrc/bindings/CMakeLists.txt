file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ../ops/*.cpp)
pybind11_add_module(_C MODULE NO_EXTRAS ${sources})
target_link_libraries(_C PRIVATE hotops::core torch::torch)
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)

# Each file that includes torch's headers costs about 15 s before any of our code is compiled. A
# unity build pays that once for a group of files, whose internal names must therefore differ.
if(HOTOPS_UNITY_BUILD)
  set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    set(group other_ops)
    if(source MATCHES "/ops/(nn|common)/[^/]+$")
      set(group nn_ops)
    elseif(NOT source MATCHES "/ops/[^/]+/[^/]+$")
      set(group bindings)
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endif()

list(JOIN HOTOPS_CUDA_ARCH_LIST " " cuda_architectures)
configure_file(build_facts.py.in _build_facts.py @ONLY)
install(TARGETS _C DESTINATION hotops COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build_facts.py
        DESTINATION hotops COMPONENT python EXCLUDE_FROM_ALL)
