#include "core/data/token_stream.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <numeric>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace hotops::data {
namespace {

// Linux allows a process 65,530 maps. Shards beyond this many are mapped for each read.
constexpr int kMaxKeptShards = 8192;
std::atomic<int> kept_shards = 0;

[[noreturn]] void report_damage(const ArrayFile& file, const std::string& problem) {
  throw std::invalid_argument(file.path + ": the shard is damaged: " + problem);
}

class MappedArray {
 public:
  MappedArray(const ArrayFile& file, int64_t element_bytes)
      : first_byte_(file.first_byte), size_(file.first_byte + file.length * element_bytes) {
    const int descriptor = open(file.path.c_str(), O_RDONLY | O_CLOEXEC);
    struct stat facts {};
    const bool is_open = descriptor >= 0 && fstat(descriptor, &facts) == 0;
    if (is_open && facts.st_size == size_) {
      base_ = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
    }
    const std::error_code error(errno, std::generic_category());
    if (descriptor >= 0) close(descriptor);
    if (is_open && facts.st_size != size_) {
      report_damage(file, "its size has changed since the dataset was opened");
    }
    if (base_ == MAP_FAILED) throw std::filesystem::filesystem_error("mmap", file.path, error);
  }
  MappedArray(const MappedArray&) = delete;
  MappedArray& operator=(const MappedArray&) = delete;
  ~MappedArray() { munmap(base_, size_); }

  template <class Element>
  const Element* elements() const {
    return reinterpret_cast<const Element*>(static_cast<const char*>(base_) + first_byte_);
  }

  void prefetch(int64_t first_byte, int64_t bytes) const {
    static const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t begin = first_byte_ + first_byte;
    madvise(static_cast<char*>(base_) + begin / page * page, begin % page + bytes, MADV_WILLNEED);
  }

 private:
  int64_t first_byte_;
  int64_t size_;
  void* base_ = MAP_FAILED;
};

// Returns the highest id.
template <class Id>
int64_t widen_ids(const Id* ids, int64_t count, int64_t* out) {
  Id highest = 0;
  for (int64_t i = 0; i < count; ++i) {
    out[i] = ids[i];
    highest = std::max(highest, ids[i]);
  }
  return highest;
}

}  // namespace

class TokenStream::Shard {
 public:
  Shard(const ShardFiles& files, int token_bytes)
      : files_(files),
        token_bytes_(token_bytes),
        tokens_(files.tokens, token_bytes),
        offsets_(files.offsets, sizeof(int64_t)) {
    if (offset(0) != 0 || offset(files.offsets.length - 1) != files.tokens.length) {
      report_damage(files.offsets, "its offsets don't run from 0 to the number of tokens");
    }
  }

  void prefetch(int64_t first, int64_t count) const {
    tokens_.prefetch(first * token_bytes_, count * token_bytes_);
  }

  void read(int64_t first, int64_t count, int64_t vocab_size, const Row& row) const {
    const int64_t highest = copy_ids(first, count, row.ids);
    if (highest >= vocab_size) {
      report_damage(files_.tokens, "it holds the id " + std::to_string(highest) +
                                       ", but the vocabulary's size is " +
                                       std::to_string(vocab_size));
    }
    std::copy_n(row.ids, count, row.labels);
    // A shard holds whole documents, so its part of a run always starts at position 0.
    for (int64_t document = document_at(first), done = 0; done < count; ++document) {
      check_order(offset(document), offset(document + 1), files_.tokens.length);
      const int64_t end = std::min(offset(document + 1) - first, count);
      std::iota(row.positions + done, row.positions + end, int64_t{0});
      row.labels[done] = kIgnoredLabel;
      done = end;
    }
  }

 private:
  int64_t offset(int64_t document) const { return offsets_.elements<int64_t>()[document]; }

  int64_t copy_ids(int64_t first, int64_t count, int64_t* out) const {
    if (token_bytes_ == 1) return widen_ids(tokens_.elements<uint8_t>() + first, count, out);
    if (token_bytes_ == 2) return widen_ids(tokens_.elements<uint16_t>() + first, count, out);
    return widen_ids(tokens_.elements<uint32_t>() + first, count, out);
  }

  // A binary search that checks the offsets it sees. Checking all would mean reading all.
  int64_t document_at(int64_t token) const {
    int64_t low = 0;
    for (int64_t high = files_.offsets.length - 1; high - low > 1;) {
      const int64_t middle = std::midpoint(low, high);
      check_order(offset(low), offset(middle), offset(high));
      (offset(middle) <= token ? low : high) = middle;
    }
    if (low > 0) check_order(offset(low - 1), offset(low), token);
    return low;
  }

  void check_order(int64_t before, int64_t value, int64_t after) const {
    if (value < before || value > after) {
      report_damage(files_.offsets, "its offsets are not in rising order");
    }
  }

  const ShardFiles& files_;
  int token_bytes_;
  MappedArray tokens_;
  MappedArray offsets_;
};

TokenStream::TokenStream(std::vector<ShardFiles> shards, int token_bytes, int64_t vocab_size)
    : files_(std::move(shards)),
      token_bytes_(token_bytes),
      vocab_size_(vocab_size),
      mapped_(files_.size()) {
  for (const ShardFiles& shard : files_) starts_.push_back(starts_.back() + shard.tokens.length);
}

TokenStream::~TokenStream() {
  for (const Shard* shard : mapped_) {
    if (shard != nullptr) --kept_shards;
    delete shard;
  }
}

void TokenStream::for_each_part(int64_t first, int64_t count, const auto& visit) const {
  if (first < 0 || count > size() - first) throw std::out_of_range("the run is out of range");
  for (int64_t done = 0; done < count;) {
    const auto index = std::ranges::upper_bound(starts_, first + done) - starts_.begin() - 1;
    const Shard* shard = mapped_[index];
    std::unique_ptr<const Shard> fresh;
    if (shard == nullptr) {
      fresh = std::make_unique<const Shard>(files_[index], token_bytes_);
      shard = fresh.get();
    }
    const int64_t part = std::min(count - done, starts_[index + 1] - first - done);
    visit(*shard, first + done - starts_[index], part, done);
    done += part;
    const Shard* none = nullptr;
    if (fresh && kept_shards < kMaxKeptShards &&
        mapped_[index].compare_exchange_strong(none, shard)) {
      mapped_[index] = fresh.release();
      ++kept_shards;
    }
  }
}

void TokenStream::prefetch(int64_t first, int64_t count) const {
  for_each_part(first, count, [](const Shard& shard, int64_t start, int64_t part, int64_t) {
    shard.prefetch(start, part);
  });
}

void TokenStream::read(int64_t first, int64_t count, const Row& row) const {
  for_each_part(first, count, [&](const Shard& shard, int64_t start, int64_t part, int64_t done) {
    shard.read(start, part, vocab_size_, {row.ids + done, row.positions + done, row.labels + done});
  });
}

}  // namespace hotops::data
