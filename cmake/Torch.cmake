# Finds the user's torch by asking Python: find_package(Torch) would override the CUDA architectures.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "hotops needs the headers of ${Python_EXECUTABLE}. Install them:\n"
    "  sudo apt-get install python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}-dev\n")
endif()

# pip's build isolation hides the user's packages through PYTHONPATH, which -E ignores.
foreach(flags "" "-E")
  execute_process(COMMAND ${Python_EXECUTABLE} ${flags} ${CMAKE_CURRENT_LIST_DIR}/describe_torch.py
                  RESULT_VARIABLE torch_missing OUTPUT_VARIABLE torch_facts ERROR_VARIABLE torch_error)
  if(NOT torch_missing)
    break()
  endif()
endforeach()
if(torch_missing)
  message(FATAL_ERROR
    "hotops builds against your installed torch, which this build cannot see.\n"
    "With pip, install it first:\n"
    "  pip install 'torch>=2.11'\n"
    "If it is installed, add --no-build-isolation to your command, after:\n"
    "  pip install scikit-build-core pybind11 cmake ninja\n"
    "With uv pip, always add --no-build-isolation, after:\n"
    "  uv pip install 'torch>=2.11' scikit-build-core pybind11 cmake ninja\n"
    "In a uv project, add this to pyproject.toml:\n"
    "  [tool.uv.extra-build-dependencies]\n"
    "  hotops = [{ requirement = \"torch\", match-runtime = true }]\n"
    "${Python_EXECUTABLE} said:\n${torch_error}")
endif()
foreach(fact VERSION ROOT CUDA CXX11_ABI LOCAL_GPUS)
  string(JSON TORCH_${fact} GET "${torch_facts}" ${fact})
endforeach()
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "hotops needs torch 2.11 or newer and found ${TORCH_VERSION}. Run:\n"
                      "  pip install --upgrade torch\n")
endif()
message(STATUS "hotops: building against torch ${TORCH_VERSION}")

add_library(torch::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(torch::torch INTERFACE
                           ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_compile_definitions(torch::torch INTERFACE
                           _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI} AT_PER_OPERATOR_HEADERS)
target_link_directories(torch::torch INTERFACE ${TORCH_ROOT}/lib)
target_link_libraries(torch::torch INTERFACE c10 torch_cpu torch_python)

execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})
