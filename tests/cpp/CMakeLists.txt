find_package(GTest)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "The tests need GoogleTest. Install it with one of:\n"
                      "  sudo apt-get install libgtest-dev\n"
                      "  conda install -c conda-forge gtest\n")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(hotops_tests ${sources})
target_link_libraries(hotops_tests PRIVATE hotops::core fuzz_checks GTest::gtest_main)
target_compile_definitions(hotops_tests PRIVATE
                           HOTOPS_FUZZ_SEEDS="${PROJECT_SOURCE_DIR}/tests/fuzz/seeds")
add_test(NAME core COMMAND hotops_tests)
