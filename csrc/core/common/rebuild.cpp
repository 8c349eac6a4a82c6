#include "core/common/rebuild.h"

#include <utility>

namespace hotops {
namespace {

std::string& stored_command() {
  static std::string command = "cmake --fresh -B build -DHOTOPS_PYTHON=OFF -DHOTOPS_CUDA=ON";
  return command;
}

}  // namespace

const std::string& rebuild_command() { return stored_command(); }

void set_rebuild_command(std::string command) { stored_command() = std::move(command); }

}  // namespace hotops
