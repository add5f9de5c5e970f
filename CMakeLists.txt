cmake_minimum_required(VERSION 3.18...3.31)
project(packhorse LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/bindings.cpp
  csrc/tape.cpp
  csrc/thread_pool.cpp
  csrc/ops/attention.cpp
  csrc/ops/experts.cpp
  csrc/ops/latent.cpp
  csrc/ops/linear.cpp
  csrc/ops/route.cpp
  csrc/ops/rows.cpp
  csrc/isa/portable.cpp
)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)
# A compiler that is free to fuse multiplies and adds may fuse them in one block shape and not in another, which would
# break batch invariance.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)

# Only these two files may use the wider instructions, so one build runs on every x86-64 processor.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)  # false alarms in its own intrinsics
  endif()
  target_sources(_native PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  target_compile_definitions(_native PRIVATE PACKHORSE_X86_KERNELS)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
endif()

install(TARGETS _native LIBRARY DESTINATION packhorse/backends/cpu)
