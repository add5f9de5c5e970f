// The ops that touch the cache.
#include "ops/ops.h"

namespace packhorse {
namespace {

constexpr int kQueriesPerTask = 96;  // enough to make the widening of a span cheap, and few enough for the L2 cache

// The batch's rows in blocks of neighbouring tokens, none of which crosses from one request to the next.
class RowBlocks {
 public:
  struct Block {
    int request, first, count;
  };

  RowBlocks(const Step& step, int length)
      : blocks_(reinterpret_cast<Block*>(step.workspace.integers.take(3 * step.batch.tokens.size()))) {
    const auto& starts = step.batch.row_starts;
    for (int request = 0; request < step.batch.requests(); ++request)
      for (int first = starts[request]; first < starts[request + 1]; first += length)
        blocks_[count_++] = {request, first, std::min(length, starts[request + 1] - first)};
  }

  int count() const { return count_; }
  const Block& operator[](int index) const { return blocks_[index]; }

 private:
  Block* blocks_;
  int count_ = 0;
};

}  // namespace

Op store(Tensor x, Slab slab, LedgerEntry* ledger) {
  require(x.width == slab.heads * slab.width && !x.selected, "store: the input does not match the slab");
  return [=](const Step& step) {
    const Batch& batch = step.batch;
    const RowBlocks blocks(step, 2 * kLanes);
    step.pool.run(blocks.count(), [&](int task, int) {
      const auto [request, first, count] = blocks[task];
      const uint32_t* pages = batch.pages_of(request);
      for (int row = first; row < first + count; ++row) {
        step.kernels.store(slab, pages, batch.positions[row], x.row(row));
        if (!ledger || batch.stamps.empty()) continue;
        LedgerEntry& entry = ledger[pages[batch.positions[row] / (slab.page_strips * kLanes)]];
        __atomic_fetch_add(&entry.filled, 1, __ATOMIC_RELAXED);  // two blocks may share a page
        __atomic_fetch_add(&entry.stamp_sum, batch.stamps[row], __ATOMIC_RELAXED);
      }
    });
  };
}

Op attend(Tensor queries, Slab keys, Slab values, float scale, Tensor out) {
  const int group = queries.width / (keys.heads * keys.width);
  require(group > 0 && queries.width == group * keys.heads * keys.width && !queries.selected,
          "attend: the queries do not match the keys");
  require(keys.token_minor && !values.token_minor && keys.heads == values.heads && keys.format == values.format,
          "attend: the keys do not match the values");
  require(out.width == group * values.heads * values.width, "attend: the output does not match the values");
  const int block_tokens = ceil_div(kQueriesPerTask, group);
  const size_t scratch_floats = attention_scratch_floats(block_tokens * group, keys.width, values.width);
  return [=](const Step& step) {
    const RowBlocks blocks(step, block_tokens);
    float* scratch = step.workspace.floats.take(scratch_floats * step.pool.threads());
    step.pool.run(blocks.count() * keys.heads, [&](int task, int thread) {
      // Last block first: in a prompt, that is the longest task.
      const auto [request, first, count] = blocks[blocks.count() - 1 - task / keys.heads];
      const int head = task % keys.heads;
      step.kernels.attend({
          .keys = &keys,
          .values = &values,
          .pages = step.batch.pages_of(request),
          .cached_head = head,
          .group = group,
          .first_position = step.batch.positions[first],
          .tokens = count,
          .queries = queries.row(first) + head * group * keys.width,
          .output = out.row(first) + head * group * values.width,
          .query_stride = queries.stride,
          .output_stride = out.stride,
          .scale = scale,
          .scratch = scratch + thread * scratch_floats,
      });
    });
  };
}

}  // namespace packhorse
