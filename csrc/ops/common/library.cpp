#include <torch/library.h>

// Each op adds its own schema, in a TORCH_LIBRARY_FRAGMENT beside its kernels.
TORCH_LIBRARY(hotops, library) { static_cast<void>(library); }
