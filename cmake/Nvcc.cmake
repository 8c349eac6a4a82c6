# Sets CMAKE_CUDA_COMPILER to an nvcc that suits torch, and NVCC_CODES to what it can compile for.
string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA}")
if(TORCH_CUDA)
  set(wanted_toolkit " cuda-version=${TORCH_CUDA}")
endif()
string(CONCAT get_nvcc "Set CUDA_HOME to a CUDA Toolkit ${TORCH_CUDA}, or install one:\n"
       "  conda install -c conda-forge cuda-nvcc${wanted_toolkit}\n${opt_out}")

if(NOT CMAKE_CUDA_COMPILER)
  if(DEFINED ENV{CUDACXX})
    get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS nvcc_options)
  else()
    find_program(nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  endif()
else()
  set(nvcc ${CMAKE_CUDA_COMPILER})
endif()
if(NOT nvcc)
  message(FATAL_ERROR "No nvcc was found. ${get_nvcc}")
endif()

execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_banner)
if(NOT nvcc_banner MATCHES "release (([0-9]+)\\.[0-9]+)")
  message(FATAL_ERROR "${nvcc} is not a working nvcc. ${get_nvcc}")
endif()
set(NVCC_VERSION ${CMAKE_MATCH_1})
# The Hopper kernels use st.async, which came with 12.1.
if(NVCC_VERSION VERSION_LESS 12.1)
  message(FATAL_ERROR "hotops needs nvcc 12.1 or newer, but ${nvcc} is ${NVCC_VERSION}. ${get_nvcc}")
elseif(TORCH_CUDA AND NOT CMAKE_MATCH_2 EQUAL torch_cuda_major)
  message(FATAL_ERROR "torch ${TORCH_VERSION} uses CUDA ${TORCH_CUDA}, but ${nvcc} is "
                      "${NVCC_VERSION}. ${get_nvcc}")
endif()
execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE NVCC_CODES)
string(REGEX MATCHALL "[0-9]+" NVCC_CODES "${NVCC_CODES}")

# Only now, so that a build folder doesn't remember an nvcc that was refused.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The CUDA compiler")
endif()
