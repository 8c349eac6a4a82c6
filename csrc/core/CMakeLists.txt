file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(hotops_core STATIC ${sources})
add_library(hotops::core ALIAS hotops_core)
target_include_directories(hotops_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc>)
target_compile_features(hotops_core PUBLIC cxx_std_20)
# A fused multiply-add would round differently from one processor to the next.
target_compile_options(hotops_core PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
# GCC merges iterations of an outer loop and then fails to vectorise the inner one.
target_compile_options(hotops_core PRIVATE
                       "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-loop-unroll-and-jam>")
target_link_libraries(hotops_core PUBLIC Threads::Threads
                      hotops::xxhash hotops::utf8proc hotops::pcre2 hotops::json)

if(HOTOPS_WITH_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.cu)
  list(FILTER cuda_sources EXCLUDE REGEX "_sm90\\.cu$")
  target_sources(hotops_core PRIVATE ${cuda_sources})
  target_compile_definitions(hotops_core PUBLIC HOTOPS_WITH_CUDA)
  # Device assertions report bad targets and ids, so they stay on in release builds.
  set(cuda_options "$<$<COMPILE_LANGUAGE:CUDA>:-UNDEBUG;--expt-relaxed-constexpr>")
  target_compile_options(hotops_core PRIVATE "${cuda_options}")
  target_link_libraries(hotops_core PUBLIC CUDA::cudart_static)
endif()

# wgmma exists only on sm_90a. Without these kernels, a Hopper GPU takes their portable twins.
if(HOTOPS_WITH_CUDA AND CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90a?-real")
  file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS *_sm90.cu)
  add_library(hotops_sm90a OBJECT ${hopper_sources})
  set_target_properties(hotops_sm90a PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(hotops_sm90a PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_options(hotops_sm90a PRIVATE "${cuda_options}")
  target_sources(hotops_core PRIVATE $<TARGET_OBJECTS:hotops_sm90a>)
  target_compile_definitions(hotops_core PUBLIC HOTOPS_WITH_SM90A)
endif()

# The CPU's inner loops stay in units of their own, where they don't share an inlining budget.
set(cold "loader|decoders|normalizers|pre_tokenizers|post_processor|regex|trainer|vocabulary")
hotops_unity_group(hotops_core tokenizer "/tokenizer/(${cold})/[^/]+$")
hotops_unity_group(hotops_core tokenizer_gpu "/tokenizer/gpu/[^/]+\\.cpp$")
foreach(domain common ngram nn optim pq)
  hotops_unity_group(hotops_core ${domain}_cuda "/core/${domain}/[^/]+\\.cu$")
endforeach()
