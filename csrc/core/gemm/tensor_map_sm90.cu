#include "core/gemm/tensor_map.cuh"

#include <stdexcept>
#include <string>

#include "core/common/launch.cuh"

namespace hotops::gemm {
namespace {

// The extension must load on machines without the driver's library, so it isn't linked.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const auto status = cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  const auto status = cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  check_cuda(function != nullptr ? status : cudaErrorSymbolNotFound, "looking for TMA's functions");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap tensor_map(StridedRows<const void> matrix, int columns, int box_rows) {
  static const auto encode = find_encoder();
  constexpr uint64_t kAnyRow = 0x7fff0000;
  constexpr uint64_t kWrap = (uint64_t{1} << 63) / (kMaxExtent / 2);
  const uint64_t row_bytes = 2 * matrix.stride;
  const cuuint64_t extents[] = {static_cast<uint64_t>(columns), kMaxExtent, kAnyRow, kAnyRow};
  const cuuint64_t strides[] = {row_bytes, row_bytes, kWrap - row_bytes};
  const cuuint32_t box[] = {64, static_cast<uint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(matrix.data), extents,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("hotops met CUDA error " + std::to_string(status) +
                             " while describing rows of " + std::to_string(columns) +
                             " values with stride " + std::to_string(matrix.stride) + " to TMA");
  }
  return map;
}

bool is_supported_cuda(Stream /*stream*/) {
  const DeviceFacts facts = device_facts();
  return facts.architecture.hardware == 90 && facts.cluster >= 2;
}

}  // namespace hotops::gemm
