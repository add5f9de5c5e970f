#include "isa/avx2.h"

#include "kernels/table.h"

constinit const packhorse::Kernels packhorse::kAvx2Kernels = make_kernels("avx2");
