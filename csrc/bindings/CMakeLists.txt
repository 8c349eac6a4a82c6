file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ../ops/*.cpp)
pybind11_add_module(_C MODULE NO_EXTRAS ${sources})
target_link_libraries(_C PRIVATE hotops::core torch::torch)
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)

hotops_unity_group(_C other_ops "\\.cpp$")
hotops_unity_group(_C nn_ops "/ops/(nn|common)/[^/]+$")

list(JOIN HOTOPS_CUDA_ARCH_LIST " " cuda_architectures)
configure_file(build_facts.py.in _build_facts.py @ONLY)
install(TARGETS _C DESTINATION hotops COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build_facts.py
        DESTINATION hotops COMPONENT python EXCLUDE_FROM_ALL)
