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

// What a thread's share of a product is. Whole matrices make the longest reads. The same rows of every matrix
// can be fetched before it is certain which matrices will be used.
enum class Split { kByMatrix, kByRows };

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
  void set_batch_invariant() { batch_invariant_ = true; }  // The integer methods always are.
  void unpack_row(int row, float* values) const;           // Of the first matrix.

  Rows reserve_rows(Scratch& scratch, int tokens) const;
  Rows prepare(Scratch& scratch, const float* inputs, size_t stride, int tokens) const;

  // Each token's outputs start `stride` floats after the last token's.
  void multiply(int index, const float* inputs, int tokens, float* outputs, size_t stride) const;
  void multiply(std::span<const Batch> batches, Rows inputs, float* outputs, size_t stride,
                Split split = Split::kByMatrix) const;

  // The weights of `batches[batch]`, of one token each, that a split by rows gives to one thread.
  std::span<const uint8_t> share(std::span<const Batch> batches, int batch, int pool, int rank) const;

  // Tells the threads where their shares of `batches`, of one token each, start in a split by matrix.
  void announce(std::span<const Batch> batches) const;

  // Calls sink(batch, tiles, sums) for each batch and run of tiles, with sums as [tiles][tokens][kTileRows].
  template <class Sink>
  void for_each_product(std::span<const Batch> batches, Rows inputs, Split split, const Sink& sink) const {
    const int run = tiles_per_task(batches, split), count = batches.size();
    const auto runs = [&](int pool) { return ceil_div(slices_[pool].tiles.size(), run); };
    const auto batch_and_tile = [&](int pool, int task) {
      const auto [batch, place] = split == Split::kByRows
                                      ? std::pair(task % count, task / count % runs(pool))
                                      : std::pair(task / runs(pool) % count, task % runs(pool));
      return std::pair(&batches[batch], slices_[pool].tiles.begin + place * run);
    };
    const auto multiply_run = [&](int pool, int task) {
      const Slice& slice = slices_[pool];
      const auto [batch, first] = batch_and_tile(pool, task);
      const auto [next, next_tile] = batch_and_tile(pool, task + 1);
      const Range tiles{first, std::min(first + run, slice.tiles.end)};
      alignas(64) float sums[kMaxProductTiles * kMaxProductTokens * kTileRows];
      compute(*batch, inputs, slice, tiles, locate(slice, next->matrix, next_tile), sums);
      sink(*batch, tiles, sums);
    };
    workers_->run([&](int pool) { return count * runs(pool); }, multiply_run);
  }

 private:
  uint8_t* locate(const Slice& slice, int index, int tile) const;
  int tiles_per_task(std::span<const Batch> batches, Split split) const;
  void compute(const Batch& batch, Rows inputs, const Slice& slice, Range tiles, const uint8_t* next,
               float* sums) const;

  std::shared_ptr<Workers> workers_;
  Method method_;
  int count_, rows_, columns_;
  bool batch_invariant_ = false;
  std::vector<Slice> slices_;
  std::vector<float> bias_;  // [count][rows padded to tiles], or empty
};

}  // namespace ktctl
