// The shell command that errors name when this build doesn't suit the GPU.
#pragma once

#include <string>

namespace hotops {

const std::string& rebuild_command();

// Only the host knows how it was installed. Call this before any op runs.
void set_rebuild_command(std::string command);

}  // namespace hotops
