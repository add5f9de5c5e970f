#include "isa/avx512.h"

#include "kernels/table.h"

constinit const packhorse::Kernels packhorse::kAvx512Kernels = make_kernels("avx512");
