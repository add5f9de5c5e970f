// Ops in which a row depends on nothing but that row.
#include <cmath>

#include "ops/ops.h"

namespace packhorse {

Op embed(Matrix table, Tensor out) {
  require(out.width == table.columns && !out.selected, "embed: the output does not match the table");
  return [=](const Step& step) {
    for (int32_t token : step.batch.tokens) require(token >= 0 && token < table.rows, "a token id is out of range");
    step.each_row(out, [&](int row) { step.kernels.read_row(table, step.batch.tokens[row], out.row(row)); });
  };
}

Op norm(Tensor x, std::span<const float> gain, float epsilon, Tensor out) {
  require(int(gain.size()) == x.width && out.width == x.width, "norm: widths differ");
  return [=](const Step& step) {
    step.each_row(out, [&](int row) { step.kernels.norm(x.row(row), gain.data(), x.width, epsilon, out.row(row)); });
  };
}

Op scale_add(Tensor x, float factor, std::optional<Tensor> addend, Tensor out) {
  require(out.width == x.width && (!addend || addend->width == x.width), "add: widths differ");
  return [=](const Step& step) {
    step.each_row(out, [&](int row) {
      step.kernels.scale_add(x.row(row), factor, addend ? addend->row(row) : nullptr, x.width, out.row(row));
    });
  };
}

Op select_rows(Tensor x, Tensor out) {
  require(out.width == x.width && !x.selected && out.selected, "select_rows: rows can be selected only once");
  return [=](const Step& step) {
    step.each_row(out, [&](int row) { std::copy_n(x.row(step.batch.logit_rows[row]), x.width, out.row(row)); });
  };
}

Op compute_turns(std::span<const float> frequencies, Tensor turns) {
  const int count = int(frequencies.size());
  require(turns.width == 2 * count, "turns: the output does not match the frequencies");
  return [=](const Step& step) {
    step.each_row(turns, [&](int row) {
      for (int i = 0; i < count; ++i) {
        const float angle = float(step.batch.positions[row]) * frequencies[i];  // in float32, as in training
        turns.row(row)[i] = std::cos(angle);
        turns.row(row)[count + i] = std::sin(angle);
      }
    });
  };
}

Op rotate(Tensor x, Tensor turns, Tensor out) {
  require(out.width == x.width && x.width % turns.width == 0 && !x.selected, "rotate: the input is not whole heads");
  return [=](const Step& step) {
    step.each_row(out, [&](int row) {
      const int half = turns.width / 2;
      const float *cos = turns.row(row), *sin = cos + half;
      for (int head = 0; head < x.width; head += turns.width) {
        const float* in = x.row(row) + head;
        float* __restrict rotated = out.row(row) + head;
        for (int i = 0; i < half; ++i) {
          rotated[i] = in[i] * cos[i] - in[half + i] * sin[i];
          rotated[half + i] = in[half + i] * cos[i] + in[i] * sin[i];
        }
      }
    });
  };
}

}  // namespace packhorse
