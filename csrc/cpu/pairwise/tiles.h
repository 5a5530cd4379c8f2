// Partitions a matrix of pairs into tiles and schedules them on threads.
#pragma once

#include <atomic>
#include <mutex>
#include <numeric>
#include <thread>

#include "cpu/memory.h"
#include "cpu/threads.h"

namespace pdavi::PDAVI_ISA {

// The side of the largest tile. A tile buffer holds one value for each pair, in rows of kTileStride.
template <class T>
constexpr Index kTileSide = 768 / sizeof(T);
template <class T>
constexpr Index kTileStride = get_padded_stride<T>(kTileSide<T>);
template <class T>
constexpr Index kTileElements = kTileSide<T> * kTileStride<T>;

// The pairs of a call. x is packed from row 0 and y from row `y_offset`.
struct PairDomain {
  Index row_count, column_count;
  Index y_offset;
  bool is_symmetric;           // rows and columns are both x and y concatenated; only the upper triangle is visited
  Index band_begin, band_end;  // the rows whose pairs count

  static PairDomain make_symmetric(const Matrix& x, const Matrix& y) {
    return {x.rows + y.rows, x.rows + y.rows, x.rows, true, 0, x.rows + y.rows};
  }
  // Rows of x against rows of y, which starts at a multiple of the vector length.
  template <class T>
  static PairDomain make_rectangular(const Matrix& x, const Matrix& y) {
    return {x.rows, y.rows, round_up(x.rows, kLanes<T>), false, 0, x.rows};
  }

  PairDomain select_band(Index begin, Index end) const {
    return {row_count, column_count, y_offset, is_symmetric, begin, end};
  }
  // The packed row of column 0.
  Index get_column_offset() const { return is_symmetric ? 0 : y_offset; }
};

// A range of packed rows, with a ticket lock. Tiles that add to the same rows do so in the order in which they were
// scheduled, on whichever threads: the sums are repeatable with no barrier and no per-thread copy of the gradient.
struct RowBlock {
  Index first, count;
  std::atomic<Index>* current_ticket;
  Index ticket;

  template <class Body>
  void run_in_order(Body body) const {
    while (current_ticket->load(std::memory_order_acquire) != ticket) std::this_thread::yield();
    body();
    current_ticket->store(ticket + 1, std::memory_order_release);
  }
};

// Up to one vector length of a tile's rows, and their columns from `first_column`. Indices are relative to the tile.
struct RowGroup {
  Index first_row, row_count, first_column, column_end;
};

struct Tile {
  RowBlock rows, columns;
  Index band_begin, band_end;  // the domain's band, relative to the tile and clipped to its rows

  bool is_diagonal() const { return rows.first == columns.first; }

  // Calls `body(block, is_transposed)` under the lock of the rows and then, off the diagonal, of the columns.
  template <class Body>
  void run_in_order(Body body) const {
    rows.run_in_order([&] { body(rows, false); });
    if (!is_diagonal()) columns.run_in_order([&] { body(columns, true); });
  }

  // On a diagonal tile each group starts at the square that holds its part of the diagonal.
  template <class T, class Body>
  PDAVI_INLINE void for_each_row_group(Body body) const {
    for (Index i = 0; i < rows.count; i += kLanes<T>)
      body(RowGroup{i, std::min<Index>(kLanes<T>, rows.count - i), is_diagonal() ? i : 0, columns.count});
  }
};

// Approximate cycles for one vector of pairs whose matrix products have `total_depth` multiply-adds a pair.
inline double estimate_pair_cycles(Index total_depth) { return 20 + 0.5 * double(total_depth); }

template <class T>
class TileGrid {
 public:
  int thread_count;

  TileGrid(Index max_threads, const PairDomain& domain, Index total_depth) : domain_(domain) {
    const double vector_count =
        double(domain.row_count) * domain.column_count / kLanes<T> / (domain.is_symmetric ? 2 : 1);
    thread_count = choose_thread_count(max_threads, vector_count * estimate_pair_cycles(total_depth));
    // Shrink the tiles, down to one register tile's width, until threads seldom wait for the same row block.
    const Index longer_side = std::max(domain.row_count, domain.column_count);
    Index side = kTileSide<T>;
    while (thread_count > 1 && side > kTileSide<T> / 4 && divide_up(longer_side, side) < 3 * thread_count) side /= 2;
    row_side_ = balance_side(domain.row_count, side);
    column_side_ = balance_side(domain.column_count, side);
  }

  Index count_row_blocks() const { return divide_up(domain_.row_count, row_side_); }
  Index get_row_block_index(const Tile& tile) const { return tile.rows.first / row_side_; }

  // Calls `body(worker, tile)` for each tile that intersects the band. If it takes a lock on one tile it must on all.
  template <class Body>
  void for_each_tile(Scratch& scratch, Body body) const {
    const Index row_blocks = count_row_blocks(), column_blocks = divide_up(domain_.column_count, column_side_);
    const Index first_column_lock = domain_.is_symmetric ? 0 : row_blocks;
    Lock* locks = scratch.allocate_zeros<Lock>(first_column_lock + column_blocks);
    // Round r pairs blocks i and j with i + j = r · step, so each block appears once a round. The golden-ratio step
    // interleaves the two sides of an MMD, whose terms cancel, and so keeps the partial sums small.
    const Index round_count = std::max(row_blocks, column_blocks), round_size = std::min(row_blocks, column_blocks);
    Index step = Index(round_count * 0.618) | 1, next = 0;
    while (std::gcd(step, round_count) != 1) ++step;
    std::mutex mutex;

    const auto claim_tile = [&](Tile& tile) {
      const std::lock_guard guard(mutex);
      for (; next < round_count * round_size; ++next) {
        Index i = next % round_size, j = (next / round_size * step + round_count - i) % round_count;
        if (row_blocks > column_blocks) std::swap(i, j);
        const Index first_row = i * row_side_, row_count = std::min(row_side_, domain_.row_count - first_row);
        tile.band_begin = std::max<Index>(domain_.band_begin - first_row, 0);
        tile.band_end = std::min(domain_.band_end - first_row, row_count);
        if ((domain_.is_symmetric && j < i) || tile.band_begin >= tile.band_end) continue;
        tile.columns = tile.rows = locks[i].reserve_block(first_row, row_count);
        if (first_column_lock + j != i)
          tile.columns = locks[first_column_lock + j].reserve_block(
              domain_.get_column_offset() + j * column_side_,
              std::min(column_side_, domain_.column_count - j * column_side_));
        ++next;
        return true;
      }
      return false;
    };
    run_on_threads(thread_count, [&](int worker) {
      for (Tile tile; claim_tile(tile);) body(worker, tile);
    });
  }

 private:
  struct Lock {
    std::atomic<Index> current_ticket;
    Index next_ticket;

    RowBlock reserve_block(Index first, Index count) { return {first, count, &current_ticket, next_ticket++}; }
  };

  // The side that splits `count` into equal blocks of at most `max_side`.
  static Index balance_side(Index count, Index max_side) {
    return round_up(divide_up(count, divide_up(count, max_side)), kLanes<T>);
  }

  PairDomain domain_;
  Index row_side_, column_side_;
};

}  // namespace pdavi::PDAVI_ISA
