// The ops of latent attention: per-head products, the sparse indexer's selection, and the attention itself.
#include <cmath>
#include <numeric>

#include "ops/products.h"

namespace packhorse {
namespace {

// The positions of the `top` highest scores, in rising order. In a tie the earlier position wins.
void keep_highest(float* scores, int count, int top, float* spare, float* positions) {
  std::replace_if(
      scores, scores + count, [](float score) { return std::isnan(score); }, INFINITY);  // so that it shows
  std::copy_n(scores, count, spare);
  std::nth_element(spare, spare + top - 1, spare + count, std::greater<>());
  const float threshold = spare[top - 1];
  auto ties = top - std::count_if(scores, scores + count, [&](float score) { return score > threshold; });
  for (int position = 0; position < count; ++position)
    if (scores[position] > threshold || (scores[position] == threshold && ties-- > 0)) *positions++ = float(position);
}

}  // namespace

Op head_linear(Tensor x, Matrix matrix, Tensor out) {
  const int heads = matrix.experts, in_width = x.width / heads, kept = in_width - matrix.columns;
  require(x.width % heads == 0 && kept >= 0 && out.width == heads * (matrix.rows + kept),
          "head_linear: the matrices do not fit their operands");
  return [=](const Step& step) {
    // A product is written in whole tiles, which could reach into the next head. So it goes through scratch.
    const int count = step.rows(x), block = std::min(count, kRowBlock), slots = block * step.pool.threads();
    if (count == 0) return;
    const size_t padded = round_up(matrix.rows, kLanes), groups = ceil_div(matrix.columns, kGroup);
    float* products = step.workspace.floats.take(slots * padded);
    ActivationGroup* rounded = step.workspace.inputs.take(slots * groups);
    Row* all_rows = step.workspace.rows.take(slots);
    step.pool.run(heads * ceil_div(count, block), [&](int task, int thread) {
      const int head = task % heads, first = task / heads * block, length = std::min(block, count - first);
      Row* rows = all_rows + thread * block;
      for (int i = 0; i < length; ++i) {
        const size_t slot = thread * block + i;
        const float* input = x.row(first + i) + head * in_width;
        rows[i] = {input, products + slot * padded, 1};
        if (code_offset(matrix.format)) {
          step.kernels.quantize(input, matrix.columns, matrix.format, rounded + slot * groups);
          rows[i].input = rounded + slot * groups;
        }
      }
      step.kernels.matmul({&matrix, nullptr, Epilogue::kStore, head, 0, int(padded / kLanes), rows, length});
      for (int i = 0; i < length; ++i) {
        float* rest = std::copy_n(rows[i].output, matrix.rows, out.row(first + i) + head * (matrix.rows + kept));
        std::copy_n(x.row(first + i) + head * in_width + matrix.columns, kept, rest);
      }
    });
  };
}

Op select_tokens(Tensor queries, Tensor weights, Slab keys, Tensor selection) {
  require(keys.heads == 1 && keys.token_minor && queries.width == weights.width * keys.width && !queries.selected,
          "select_tokens: the queries do not match the keys");
  return [=](const Step& step) {
    const Batch& batch = step.batch;
    if (batch.positions.empty()) return;
    const size_t longest = round_up(*std::max_element(batch.positions.begin(), batch.positions.end()) + 1, kSpan);
    const size_t thread_floats = 2 * longest + index_scratch_floats(weights.width, keys.width);
    float* scratch = step.workspace.floats.take(thread_floats * step.pool.threads());
    step.pool.run(step.rows(queries), [&](int row, int thread) {
      const int count = batch.positions[row] + 1;
      if (count <= selection.width) return std::iota(selection.row(row), selection.row(row) + count, 0.f);
      float *scores = scratch + thread * thread_floats, *spare = scores + longest;
      step.kernels.score_index({&keys, batch.pages_of(batch.request_of(row)), count, weights.width, queries.row(row),
                                weights.row(row), scores, spare + longest});
      keep_highest(scores, count, selection.width, spare, selection.row(row));
    });
  };
}

Op attend_latent(Tensor queries, Slab latents, float scale, std::optional<Tensor> selection, Tensor out) {
  const int heads = queries.width / latents.width;
  require(latents.heads == 1 && !latents.token_minor && heads > 0 && queries.width == heads * latents.width &&
              out.width % heads == 0 && out.width <= queries.width && !queries.selected,
          "attend_latent: the queries do not match the latents");
  const int value_width = out.width / heads;
  return [=](const Step& step) {
    const Batch& batch = step.batch;
    const int rows = step.rows(queries), threads = step.pool.threads();
    if (rows == 0) return;
    // Heads don't interact, so when there are too few rows to go round, threads share a row's heads.
    const int block = round_up(ceil_div(heads, ceil_div(threads, rows)), kLanes), blocks = ceil_div(heads, block);
    const size_t thread_floats = latent_scratch_floats(block, latents.width);
    float* scratch = step.workspace.floats.take(thread_floats * threads);
    step.pool.run(rows * blocks, [&](int task, int thread) {
      const int row = rows - 1 - task / blocks, head = task % blocks * block, visible = batch.positions[row] + 1;
      step.kernels.attend_latent({
          .latents = &latents,
          .pages = batch.pages_of(batch.request_of(row)),
          .positions = selection ? selection->row(row) : nullptr,
          .count = selection ? std::min(visible, selection->width) : visible,
          .heads = std::min(block, heads - head),
          .value_width = value_width,
          .queries = queries.row(row) + head * latents.width,
          .output = out.row(row) + head * value_width,
          .scale = scale,
          .scratch = scratch + thread * thread_floats,
      });
    });
  };
}

}  // namespace packhorse
