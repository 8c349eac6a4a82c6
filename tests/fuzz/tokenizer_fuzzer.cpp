// libFuzzer's entry points. Changing bytes mostly breaks the syntax, so most mutations change one
// value of the parsed file instead.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <random>

#include "check_tokenizer.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

using Json = nlohmann::json;
using Random = std::minstd_rand;

// Picks a random value one level at a time, so that a large vocabulary doesn't get most mutations.
Json& some_value(Json& value, Random& random, bool may_stop = false) {
  if (!value.is_structured() || value.empty() || (may_stop && random() % 5 == 0)) return value;
  return some_value(*std::next(value.begin(), random() % value.size()), random, true);
}

std::string mutated(std::string text) {
  const size_t size = text.size();
  text.resize(size + 32);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  return text;
}

Json some_number(Random& random) {
  constexpr std::array<int64_t, 6> kEdges = {-1, 255, 65536, INT32_MAX, UINT32_MAX, INT64_MAX};
  return random() % 4 == 0 ? Json(kEdges[random() % kEdges.size()]) : Json(random() % 20);
}

void mutate(Json& value, const Json& donor, Random& random) {
  if (random() % 6 == 0 || value.is_null()) {
    value = donor;
  } else if (value.is_string()) {
    const std::string text = value;
    value =
        donor.is_string() && random() % 3 == 0 ? text + donor.get<std::string>() : mutated(text);
  } else if (value.is_boolean()) {
    value = !value.get<bool>();
  } else if (value.is_number()) {
    value = some_number(random);
  } else if (value.empty()) {
    value = nullptr;
  } else if (const auto item = std::next(value.begin(), random() % value.size());
             random() % 2 == 0) {
    value.erase(item);
  } else if (value.is_array()) {
    value.push_back(Json(*item));
  } else {
    value[mutated(item.key())] = value.size();
  }
}

size_t write(const Json& file, uint8_t* out, size_t max_size) {
  const std::string text = file.dump(-1, ' ', false, Json::error_handler_t::ignore);
  return std::copy_n(text.begin(), std::min(text.size(), max_size), out) - out;
}

Json parse(const uint8_t* data, size_t size) {
  return Json::parse(data, data + size, nullptr, /*allow_exceptions=*/false);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  hotops::tokenizer::check_tokenizer({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  Random random(seed);
  Json file = parse(data, size);
  if (!file.is_object() || random() % 16 == 0) return LLVMFuzzerMutate(data, size, max_size);
  const Json donor = some_value(file, random);
  mutate(random() % 4 == 0 ? file["text"] : some_value(file, random), donor, random);
  return write(file, data, max_size);
}

// Copies one top-level member, such as the normalizer, from another file.
extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size,
                                            const uint8_t* other_data, size_t other_size,
                                            uint8_t* out, size_t max_size, unsigned seed) {
  Json file = parse(data, size);
  const Json other = parse(other_data, other_size);
  if (!file.is_object() || !other.is_object() || other.empty()) return 0;
  const auto stage = std::next(other.begin(), seed % other.size());
  file[stage.key()] = *stage;
  return write(file, out, max_size);
}

#pragma GCC visibility pop
