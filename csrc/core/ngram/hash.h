// Hashes each position's last few token ids into rows of embedding tables.
#pragma once

#include <array>
#include <cstdint>

#include "core/common/portability.h"

namespace hotops::ngram {

inline constexpr int kMaxOrder = 8;

// A strided view of int64, int32 or one-byte values. An omitted argument has no data.
struct IntegerMatrix {
  const void* data = nullptr;
  int element_bytes = sizeof(int64_t);
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  HOTOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HOTOPS_HOST_DEVICE int64_t operator()(int64_t row, int64_t column) const {
    const int64_t index = row * row_stride + column * column_stride;
    if (element_bytes == sizeof(int64_t)) return static_cast<const int64_t*>(data)[index];
    if (element_bytes == sizeof(int32_t)) return static_cast<const int32_t*>(data)[index];
    return static_cast<const uint8_t*>(data)[index];
  }
};

// The hash function. Its arrays are contiguous, and on the device that hashes.
struct HashConstants {
  const int64_t* multipliers = nullptr;  // [layers, max_order]
  const int64_t* primes = nullptr;       // [layers, order_count, heads]
  const int64_t* offsets = nullptr;      // as primes
  const int64_t* token_map = nullptr;    // [vocab_size], or null to hash the raw ids
  int64_t vocab_size = 0;
  int64_t pad_id = 0;       // raw, below vocab_size
  bool pad_is_eos = false;  // whether an earlier pad_id also hides all before it
  std::array<int, kMaxOrder> orders{};
  int order_count = 0;
  int max_order = 0;
  int layers = 0;
  int heads = 0;

  // How many table rows a position gets.
  HOTOPS_HOST_DEVICE int width() const { return layers * order_count * heads; }
};

// The ids to hash. A sequence is a row or, with cu_seqlens, a document of the flattened batch.
struct TokenBatch {
  int64_t rows = 0;
  int64_t length = 0;
  int64_t documents = 0;
  IntegerMatrix ids{};         // [rows, length]
  IntegerMatrix mask{};        // [rows, length]; zero switches a position off
  IntegerMatrix cu_seqlens{};  // [1, documents + 1]
  IntegerMatrix history{};     // [sequences, max_order - 1], oldest first

  HOTOPS_HOST_DEVICE int64_t positions() const { return rows * length; }
};

// Both fill table_rows, [positions, width]. For a bad id, prime or cu_seqlens the CPU throws
// std::out_of_range or std::invalid_argument, and the GPU trips a device assertion.
void hash_cpu(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
              int threads);
// table_rows must be aligned to 16 bytes.
void hash_cuda(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
               Stream stream);

}  // namespace hotops::ngram
