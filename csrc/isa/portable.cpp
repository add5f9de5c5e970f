#include "isa/portable.h"

#include "kernels/table.h"

constinit const packhorse::Kernels packhorse::kPortableKernels = make_kernels("portable");
