// The shards of one folder, read as one stream of tokens through memory maps.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace hotops::data {

inline constexpr int64_t kIgnoredLabel = -100;

// The elements of a .npy file, which start at the byte `first_byte` and end with the file.
struct ArrayFile {
  std::string path;
  int64_t first_byte;
  int64_t length;
};

struct ShardFiles {
  ArrayFile tokens;
  ArrayFile offsets;  // The documents' int64 bounds, from 0 to tokens.length.
};

// Where to write a run of tokens.
struct Row {
  int64_t* ids;
  int64_t* positions;
  int64_t* labels;
};

// Maps a shard when it is first read, and keeps no file open. Any thread may read at any time.
// There is no lock, so a process that is forked during a read can read too.
class TokenStream {
 public:
  TokenStream(std::vector<ShardFiles> shards, int token_bytes, int64_t vocab_size);
  TokenStream(const TokenStream&) = delete;
  TokenStream& operator=(const TokenStream&) = delete;
  ~TokenStream();

  int64_t size() const { return starts_.back(); }

  // Asks the system to start loading these tokens, so that the reads of many runs overlap.
  void prefetch(int64_t first, int64_t count) const;

  // Positions restart at `first` and at each document, and the label there is ignored. Damage in
  // a shard throws std::invalid_argument.
  void read(int64_t first, int64_t count, const Row& row) const;

 private:
  class Shard;

  // Calls visit(shard, its first token, how many tokens, how many came before) for each part.
  void for_each_part(int64_t first, int64_t count, const auto& visit) const;

  std::vector<ShardFiles> files_;
  int token_bytes_;
  int64_t vocab_size_;
  std::vector<int64_t> starts_{0};
  mutable std::vector<std::atomic<const Shard*>> mapped_;
};

}  // namespace hotops::data
