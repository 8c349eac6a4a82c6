// Prints the ids of a text: encode tokenizer.json "Hello world"
#include <core/tokenizer/tokenizer.h>

#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: encode TOKENIZER_JSON TEXT");
  const std::ifstream file(argv[1]);
  if (!file) throw std::invalid_argument(std::string("cannot read ") + argv[1]);
  std::stringstream json;
  json << file.rdbuf();

  const hotops::tokenizer::Tokenizer tokenizer(json.str(), /*cache_bytes=*/1 << 20);
  const auto ids = tokenizer.encode(std::string_view(argv[2]));
  for (const auto id : std::span(ids.data(), ids.size())) std::cout << id << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
