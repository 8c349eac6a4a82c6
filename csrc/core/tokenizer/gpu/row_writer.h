#pragma once

#include "core/tokenizer/gpu/slab_encoder.h"
#include "core/tokenizer/tokenizer.h"

namespace hotops::tokenizer::gpu {

// Finishes a call: it has the CPU encode the texts that were left to it, and post-processes all.
class RowWriter {
 public:
  RowWriter(Device& device, const Tokenizer& cpu, const Batch& batch, const EncodeOptions& options)
      : device_(device), cpu_(cpu), batch_(batch), options_(options) {}

  // Throws the CPU's error for that text.
  [[noreturn]] void refuse(int64_t text) const;

  void write(const PlainIds& from_gpu, int64_t cpu_texts, const PostProcessor& post_processor,
             int threads, const Output& output) const;

 private:
  void check_on_cpu(int64_t text) const;
  PlainIds encode_on_cpu(int64_t count, int threads) const;

  Device& device_;
  const Tokenizer& cpu_;
  Batch batch_;
  EncodeOptions options_;
};

}  // namespace hotops::tokenizer::gpu
