#pragma once

#include <string>

#include "step.h"

namespace packhorse {

// The kernels that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

struct Limits {
  int rows, logit_rows, pages, page_size;
};

// A model's ops, recorded once and replayed for every step.
class Tape {
 public:
  Tape(const std::string& instruction_set, int threads, Limits limits);

  void record(Op op) { ops_.push_back(std::move(op)); }

  // One caller at a time. Throws, before it writes to the cache, if the batch points outside any buffer.
  void replay(const Batch& batch);

 private:
  void check(const Batch& batch) const;

  const Kernels& kernels_;
  const Limits limits_;
  ThreadPool pool_;
  Workspace workspace_;
  std::vector<Op> ops_;
};

}  // namespace packhorse
