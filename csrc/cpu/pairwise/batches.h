// Divides the threads between the entries of a batch and the tiles of one entry.
#pragma once

#include <exception>

#include "cpu/pairwise/tiles.h"

namespace pdavi::PDAVI_ISA {

// Every thread reads every row. With few rows, however wide, moving them between cores takes longer than the products.
inline Index limit_pair_threads(Index max_threads, Index row_count) { return row_count < 300 ? 1 : max_threads; }

// Calls `body(entry, max_threads)` for each entry of the batch of `x`, whose rows are paired with those of `y`, if any.
template <class Body>
void for_each_batch_entry(Index max_threads, const Matrix& x, const Matrix& y, Body body) {
  const Index entry_count = x.batch_size, row_count = x.rows + y.rows;
  const Index entry_threads = limit_pair_threads(max_threads, row_count);
  const double entry_cycles =
      2000 + double(row_count) * row_count / (2 * kLanes<float>)*estimate_pair_cycles(x.columns);
  const int thread_count = choose_thread_count(std::min(max_threads, entry_count), double(entry_count) * entry_cycles);
  // One thread an entry needs no synchronisation, but leaves threads idle during the last entries.
  const bool is_balanced = 5 * entry_count >= 4 * round_up(entry_count, max_threads);
  if (thread_count == 1 || (entry_threads > 1 && !is_balanced)) {
    for (Index entry = 0; entry < entry_count; ++entry) body(entry, entry_threads);
    return;
  }
  const Index chunk_size = std::max<Index>(entry_count / (8 * thread_count), 1);
  std::atomic<Index> next_entry{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr error;
  run_on_threads(thread_count, [&](int) {
    try {
      for (Index first; !has_failed && (first = next_entry.fetch_add(chunk_size)) < entry_count;)
        for (Index entry = first; entry < std::min(entry_count, first + chunk_size); ++entry) body(entry, Index(1));
    } catch (...) {
      if (!has_failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace pdavi::PDAVI_ISA
