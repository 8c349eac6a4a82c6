# GoogleTest runs the same checks on the seeds.
add_library(fuzz_checks STATIC check_tokenizer.cpp)
target_include_directories(fuzz_checks PUBLIC .)
target_link_libraries(fuzz_checks PUBLIC hotops::core)

# Compiled in every test build, so that it is linted and never goes stale.
add_library(fuzz_entry OBJECT tokenizer_fuzzer.cpp)
target_link_libraries(fuzz_entry PUBLIC fuzz_checks)

if(HOTOPS_FUZZER)
  add_executable(tokenizer_fuzzer)
  target_link_libraries(tokenizer_fuzzer PRIVATE fuzz_entry)
  target_link_options(tokenizer_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
