#include "tape.h"

#include "ops/ops.h"

namespace packhorse {
namespace {

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

bool cuts_up(std::span<const int32_t> starts, size_t total) {
  return !starts.empty() && starts.front() == 0 && size_t(starts.back()) == total &&
         std::is_sorted(starts.begin(), starts.end());
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(PACKHORSE_X86_KERNELS)
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    supported.push_back(&kAvx512Kernels);
  if (avx2) supported.push_back(&kAvx2Kernels);
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

Tape::Tape(const std::string& instruction_set, int threads, Limits limits)
    : kernels_(find_kernels(instruction_set)), limits_(limits), pool_(threads) {}

void Tape::replay(const Batch& batch) {
  check(batch);
  const Step step{batch, kernels_, pool_, workspace_};
  pool_.set_busy(true);
  for (const Op& op : ops_) op(step);
  pool_.set_busy(false);
}

void Tape::check(const Batch& batch) const {
  const size_t rows = batch.tokens.size();
  require(rows <= size_t(limits_.rows) && batch.logit_rows.size() <= size_t(limits_.logit_rows),
          "the batch has more rows than the tape was recorded for");
  require(batch.positions.size() == rows && (batch.stamps.empty() || batch.stamps.size() == rows) &&
              batch.page_starts.size() == batch.row_starts.size() && cuts_up(batch.row_starts, rows) &&
              cuts_up(batch.page_starts, batch.pages.size()),
          "the batch's arrays do not agree");
  for (uint32_t page : batch.pages) require(page < uint32_t(limits_.pages), "a page is outside the pool");
  for (int32_t row : batch.logit_rows) require(row >= 0 && size_t(row) < rows, "a logit row is outside the batch");
  for (int request = 0; request < batch.requests(); ++request) {
    const int first = batch.row_starts[request], pages = batch.page_starts[request + 1] - batch.page_starts[request];
    for (int row = first; row < batch.row_starts[request + 1]; ++row) {
      const int position = batch.positions[row];
      require(position >= 0 && position / limits_.page_size < pages, "a position is outside its page table");
      require(position - batch.positions[first] == row - first, "a request's positions are not consecutive");
    }
  }
}

}  // namespace packhorse
