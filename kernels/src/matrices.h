// A stack of packed matrices of one shape, split by rows between the pools.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "workers.h"

namespace ktctl {

// Activations in the form that a method multiplies with.
struct Rows {
  uint8_t* data;
  size_t stride;
  uint8_t* operator[](size_t row) const { return data + row * stride; }
};

// Up to kMaxProductTokens consecutive rows that go through the same matrix.
struct Batch {
  int matrix;
  int first_input;
  int first_output;
  int tokens;
};

// Appends the batches for `tokens` rows from `first`, evenly sized.
void append_batches(std::vector<Batch>& batches, int matrix, int first, int tokens);

// Apart from the accessors, every member needs the workers' turn.
class Matrices {
 public:
  struct Slice {
    Range tiles;
    Memory memory;  // [count][tiles]
  };

  Matrices(std::shared_ptr<Workers> workers, Method method, int count, int rows, int columns);

  Workers& workers() const { return *workers_; }
  Method method() const { return method_; }
  int count() const { return count_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  size_t tile_bytes() const { return 2 * panel_bytes(method_, columns_); }
  const std::vector<Slice>& slices() const { return slices_; }

  void assign(int index, const uint8_t* packed);
  void read(int descriptor, std::span<const int64_t> offsets);
  void set_bias(const float* bias);
  void unpack_row(int row, float* values) const;  // Of the first matrix.

  Rows reserve_rows(Scratch& scratch, int tokens) const;
  Rows prepare(Scratch& scratch, const float* inputs, size_t stride, int tokens) const;

  // Each token's outputs start `stride` floats after the last token's.
  void multiply(int index, const float* inputs, int tokens, float* outputs, size_t stride) const;
  void multiply(std::span<const Batch> batches, Rows inputs, float* outputs, size_t stride) const;

  // Calls sink(batch, tile, sums) once for each batch and tile, with sums as [tokens][kTileRows].
  template <class Sink>
  void for_each_product(std::span<const Batch> batches, Rows inputs, const Sink& sink) const {
    const int run = tiles_per_task(batches);
    const auto runs = [&](int pool) { return ceil_div(slices_[pool].tiles.size(), run); };
    const auto multiply_run = [&](int pool, int task) {
      const Slice& slice = slices_[pool];
      const Batch& batch = batches[task / runs(pool)];
      const int first = slice.tiles.begin + task % runs(pool) * run;
      const Range tiles{first, std::min(first + run, slice.tiles.end)};
      const size_t next = (task + 1) / runs(pool) % batches.size();
      const int next_tile = tiles.end < slice.tiles.end ? tiles.end : slice.tiles.begin;
      alignas(64) float sums[kMaxProductTiles * kMaxProductTokens * kTileRows];
      compute(batch, inputs, slice, tiles, locate(slice, batches[next].matrix, next_tile), sums);
      for (int i = 0; i < tiles.size(); ++i) sink(batch, first + i, sums + i * batch.tokens * kTileRows);
    };
    workers_->run([&](int pool) { return static_cast<int>(batches.size()) * runs(pool); }, multiply_run);
  }

 private:
  uint8_t* locate(const Slice& slice, int index, int tile) const;
  int tiles_per_task(std::span<const Batch> batches) const;
  void compute(const Batch& batch, Rows inputs, const Slice& slice, Range tiles, const uint8_t* next,
               float* sums) const;

  std::shared_ptr<Workers> workers_;
  Method method_;
  int count_, rows_, columns_;
  std::vector<Slice> slices_;
  std::vector<float> bias_;  // [count][rows padded to tiles], or empty
};

}  // namespace ktctl
