#include "matrices.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "packing.h"
#include "require.h"

namespace ktctl {
namespace {

constexpr int kEndOfFile = -1;

// Returns 0, an errno or kEndOfFile.
int read_fully(int descriptor, uint8_t* target, size_t size, int64_t offset) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor, target + done, size - done, offset + done);
    if (count == 0) return kEndOfFile;
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) done += count;
  }
  return 0;
}

}  // namespace

void append_batches(std::vector<Batch>& batches, int matrix, int first, int tokens) {
  if (tokens == 0) return;
  const int size = round_up(ceil_div(tokens, ceil_div(tokens, kMaxProductTokens)), kSlackRows);
  for (int done = 0; done < tokens; done += size) {
    batches.push_back({matrix, first + done, first + done, std::min(size, tokens - done)});
  }
}

Matrices::Matrices(std::shared_ptr<Workers> workers, Method method, int count, int rows, int columns)
    : workers_(std::move(workers)),
      method_(method),
      count_(checked_size(count, "the number of matrices", 1 << 16)),
      rows_(checked_size(rows, "the number of rows")),
      columns_(checked_size(columns, "the number of columns")) {
  for (int pool = 0; pool < workers_->pool_count(); ++pool) {
    const Range tiles = workers_->share(pool, ceil_div(rows_, kTileRows));
    slices_.push_back({tiles, workers_->allocate(pool, tile_bytes() * tiles.size() * count_)});
  }
}

uint8_t* Matrices::locate(const Slice& slice, int index, int tile) const {
  return slice.memory.get() +
         (static_cast<size_t>(index) * slice.tiles.size() + tile - slice.tiles.begin) * tile_bytes();
}

void Matrices::assign(int index, const uint8_t* packed) {
  require(index >= 0 && index < count_, "there is no matrix ", index, " in a stack of ", count_);
  for (const Slice& slice : slices_) {
    std::memcpy(locate(slice, index, slice.tiles.begin), packed + slice.tiles.begin * tile_bytes(),
                slice.tiles.size() * tile_bytes());
  }
}

void Matrices::read(int descriptor, std::span<const int64_t> offsets) {
  require(std::ssize(offsets) == count_, count_, " matrices need as many offsets, not ", offsets.size());
  for (const int64_t offset : offsets)
    require(offset >= 0 && offset < int64_t{1} << 60, offset, " is not an offset");
  const int run = std::max<size_t>(1, (4 << 20) / tile_bytes());
  const auto runs = [&](int pool) { return ceil_div(slices_[pool].tiles.size(), run); };
  std::atomic<int> failure{0};
  // Each pool reads its own slice, so most pages land on its node even where binding is not allowed.
  workers_->run([&](int pool) { return count_ * runs(pool); },
                [&](int pool, int task) {
                  const Slice& slice = slices_[pool];
                  const int index = task / runs(pool), tile = slice.tiles.begin + task % runs(pool) * run;
                  const size_t size = std::min(run, slice.tiles.end - tile) * tile_bytes();
                  const int64_t start = offsets[index] + tile * tile_bytes();
                  if (const int error = read_fully(descriptor, locate(slice, index, tile), size, start))
                    failure = error;
                });
  require(failure != kEndOfFile, "the file ends before its weights do");
  if (failure) throw std::system_error(failure, std::generic_category());
}

void Matrices::set_bias(const float* bias) {
  const size_t padded = round_up(rows_, kTileRows);
  bias_.assign(count_ * padded, 0);
  for (int index = 0; index < count_; ++index, bias += rows_)
    std::copy_n(bias, rows_, &bias_[index * padded]);
}

void Matrices::unpack_row(int row, float* values) const {
  const int tile = row / kTileRows;
  const Slice& slice = *std::ranges::find_if(slices_, [&](const Slice& s) { return tile < s.tiles.end; });
  const uint8_t* panel = locate(slice, 0, tile) + row / kPanelRows % 2 * panel_bytes(method_, columns_);
  ktctl::unpack_row(method_, panel, row % kPanelRows, columns_, values);
}

Rows Matrices::reserve_rows(Scratch& scratch, int tokens) const {
  const size_t stride = workers_->isa().row_bytes(method_, columns_);
  return {scratch.reserve<uint8_t>((tokens + kSlackRows) * stride), stride};
}

Rows Matrices::prepare(Scratch& scratch, const float* inputs, size_t stride, int tokens) const {
  const Rows rows = reserve_rows(scratch, tokens);
  workers_->for_each(tokens, row_grain(columns_), [&](int token) {
    workers_->isa().prepare_row(method_, inputs + token * stride, columns_, rows[token]);
  });
  return rows;
}

void Matrices::multiply(int index, const float* inputs, int tokens, float* outputs, size_t stride) const {
  require(index >= 0 && index < count_, "there is no matrix ", index, " in a stack of ", count_);
  std::vector<Batch> batches;
  append_batches(batches, index, 0, tokens);
  multiply(batches, prepare(workers_->buffers().rows, inputs, columns_, tokens), outputs, stride);
}

void Matrices::multiply(std::span<const Batch> batches, Rows inputs, float* outputs, size_t stride,
                        Split split) const {
  for_each_product(batches, inputs, split, [&](const Batch& batch, Range tiles, const float* sums) {
    const int first = tiles.begin * kTileRows, size = std::min(tiles.end * kTileRows, rows_) - first;
    workers_->isa().store_sums(sums, batch.tokens, size, outputs + batch.first_output * stride + first,
                               stride);
  });
}

std::span<const uint8_t> Matrices::share(std::span<const Batch> batches, int batch, int pool,
                                         int rank) const {
  const Slice& slice = slices_[pool];
  const int count = batches.size();
  const Range tasks = workers_->own_tasks(pool, rank, count * slice.tiles.size());
  const auto tile_from = [&](int task) {
    return locate(slice, batches[batch].matrix, slice.tiles.begin + ceil_div(task - batch, count));
  };
  return {tile_from(tasks.begin), tile_from(tasks.end)};
}

void Matrices::announce(std::span<const Batch> batches) const {
  const Tasks tasks{batches, tiles_per_task(batches, Split::kByMatrix), Split::kByMatrix};
  workers_->announce([&](int pool, int rank) -> const uint8_t* {
    const Slice& slice = slices_[pool];
    if (tasks.count(slice) == 0) return nullptr;
    const auto [batch, tiles] = tasks.at(slice, workers_->own_tasks(pool, rank, tasks.count(slice)).begin);
    return locate(slice, batch->matrix, tiles.begin);
  });
}

// Several tiles share the cost of fetching many tokens, as long as every thread still gets several tasks.
// One token gains less, from reading without a break, and has so little time that the last task's length
// counts.
int Matrices::tiles_per_task(std::span<const Batch> batches, Split split) const {
  if (split == Split::kByRows) return 1;
  const size_t tiles = batches.size() * ceil_div(rows_, kTileRows);
  const bool one_token = std::ranges::all_of(batches, [](const Batch& batch) { return batch.tokens == 1; });
  return std::clamp<size_t>(tiles / ((one_token ? 24 : 8) * workers_->thread_count()), 1, kMaxProductTiles);
}

void Matrices::compute(const Batch& batch, Rows inputs, const Slice& slice, Range tiles, const uint8_t* next,
                       float* sums) const {
  const Isa& isa = workers_->isa();
  isa.multiply({method_, locate(slice, batch.matrix, tiles.begin), tiles.size(), next, columns_,
                inputs[batch.first_input], inputs.stride, batch.tokens, sums, batch_invariant_});
  if (bias_.empty()) return;
  const float* bias = &bias_[static_cast<size_t>(batch.matrix) * round_up(rows_, kTileRows)];
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    for (int token = 0; token < batch.tokens; ++token, sums += kTileRows) {
      isa.add_scaled(sums, bias + tile * kTileRows, 1, kTileRows);
    }
  }
}

}  // namespace ktctl
