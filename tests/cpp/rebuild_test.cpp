#ifdef HOTOPS_WITH_CUDA
#include "core/common/rebuild.h"

#include <gtest/gtest.h>

#include "core/common/launch.cuh"

namespace hotops {
namespace {

TEST(Rebuild, AGpuThatTheBuildLacksGetsTheCommand) {
  set_rebuild_command("pip install hotops.tar.gz");
  try {
    check_cuda(cudaErrorNoKernelImageForDevice, "launching a kernel");
    FAIL() << "the error was not thrown";
  } catch (const std::runtime_error& error) {
    EXPECT_TRUE(std::string_view(error.what())
                    .ends_with("not built for this GPU. Rebuild it here: "
                               "TORCH_CUDA_ARCH_LIST= pip install hotops.tar.gz"));
  }
}

}  // namespace
}  // namespace hotops
#endif
