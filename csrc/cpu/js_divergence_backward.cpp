// Gradients of the Jensen-Shannon divergence. Each logarithm is recomputed once and serves both arguments.
// JS is symmetric, so the longer side is streamed in blocks, and each thread sums its own gradient of the shorter.
#include "cpu/distributions.h"
#include "cpu/operations.h"
#include "cpu/threads.h"
#include "formulas/divergence.h"

namespace pdavi::PDAVI_ISA {
namespace {

// A streamed row takes two registers, its value and its sum; the other half is left to the logarithm.
constexpr int kTileRows = kRegisters / 4;
// Resident rows per pass: their values and sums for one vector of width stay in L1, and no float sum gets long.
constexpr Index kChunkRows = 64;

// Adds Σ g log2(p + q) over a chunk of q to `p_logs`, and over the tile of p to `q_logs`. g is (kTileRows, kChunkRows).
template <class T>
__attribute__((noinline)) void add_weighted_logs(const T* p, T* p_logs, const T* q, T* q_logs, Index q_rows, const T* g,
                                                 Index width, Index stride) {
  for (Index k = 0; k < width; k += kLanes<T>) {
    Vec<T> values[kTileRows], sums[kTileRows] = {};
    PDAVI_UNROLL for (int r = 0; r < kTileRows; ++r)
      values[r] = load(p + r * stride + k);
    for (Index c = 0; c < q_rows; ++c) {
      const Vec<T> other = load(q + c * stride + k);
      Vec<T> other_sum{};
      PDAVI_UNROLL for (int r = 0; r < kTileRows; ++r) {
        const Vec<T> log = formulas::compute_mixture_log<CoarseMath>(values[r], other),
                     upstream = splat(g[r * kChunkRows + c]);
        sums[r] += upstream * log;
        other_sum += upstream * log;
      }
      store(q_logs + c * stride + k, load(q_logs + c * stride + k) + other_sum);
    }
    PDAVI_UNROLL for (int r = 0; r < kTileRows; ++r)
      store(p_logs + r * stride + k, load(p_logs + r * stride + k) + sums[r]);
  }
}

// Converts one row's sums to its gradient, overwriting `logs`. `p` is scaled by 1 / `inverse_scale`.
template <class T>
void write_row_gradient(const T* p, T* logs, T upstream_sum, bool from_logits, T inverse_scale, Out output, Index row) {
  const Index width = output.columns;
  const T mean = inverse_scale * T(sum_vectors<T>(width, [&](auto slice) PDAVI_LAMBDA {
                   const Vec<T> gradient = formulas::compute_js_gradient<CoarseMath>(
                       load(p + slice.offset), upstream_sum, load(logs + slice.offset));
                   store(logs + slice.offset, gradient);
                   return gradient * slice.load(p);
                 }));
  if (!from_logits) return store_row(output, row, 0, width, logs);
  write_row(output, row, 0, width, logs, [&](T* result) PDAVI_LAMBDA {
    for_each_vector<T>(0, width, [&](auto slice) PDAVI_LAMBDA {
      slice.store(result, load(p + slice.offset) * inverse_scale * (load(logs + slice.offset) - mean));
    });
  });
}

template <class T>
void compute_gradients(Index max_threads, In grad, In streamed, In resident, bool from_logits, Out grad_streamed,
                       Out grad_resident) {
  const Index width = streamed.columns, stride = get_padded_stride<T>(width), resident_count = resident.rows;
  if (width == 0) return;
  const int thread_count = choose_comparison_thread_count<T>(max_threads, streamed.rows, resident_count, width);
  const int resident_thread_count = choose_comparison_thread_count<T>(max_threads, resident_count, 0, width);

  Scratch scratch;
  const Distributions<T> q{scratch.allocate<T>(resident_count * stride), width};
  const PerWorker<T> tile(scratch, thread_count, 2 * kTileRows * stride),
      q_logs(scratch, thread_count, resident_count * stride);
  const PerWorker<double> q_upstream(scratch, thread_count, resident_count);
  // A thread adds its partial sums to `q_totals` after this many rows, which bounds their rounding error.
  constexpr Index kRowsPerSum = 2048;
  const bool has_long_sums = streamed.rows > kRowsPerSum * thread_count;
  const PerWorker<T> q_totals = has_long_sums ? PerWorker<T>(scratch, thread_count, resident_count * stride) : q_logs;

  for_each_partition(resident_thread_count, resident_count, 1, [&](int, Index begin, Index end) {
    for (Index c = begin; c < end; ++c) q.set_row(c, resident, c, from_logits);
  });
  const T scale = choose_logarithm_scale(q, resident_count) / 2,
          inverse_scale = 1 / scale;  // the logarithms are of p + q
  for (Index c = 0; c < resident_count; ++c)
    for (Index k = 0; k < width; k += kLanes<T>)
      store(q[c] + k, formulas::clamp_probability<T>(load(q[c] + k) * scale));

  for_each_partition(thread_count, streamed.rows, kTileRows, [&](int worker, Index begin, Index end) {
    const Distributions<T> p{tile[worker], width};
    T *p_logs = p[kTileRows], *logs = q_logs[worker], *totals = q_totals[worker];
    std::fill_n(logs, resident_count * stride, T(0));
    if (has_long_sums) std::fill_n(totals, resident_count * stride, T(0));
    std::fill_n(q_upstream[worker], resident_count, 0.0);
    for (Index first = begin; first < end; first += kTileRows) {
      const Index count = std::min<Index>(kTileRows, end - first);
      for (Index r = 0; r < kTileRows; ++r) p.set_row(r, streamed, first + r, from_logits, scale);
      std::fill_n(p_logs, kTileRows * stride, T(0));
      double p_upstream[kTileRows] = {};
      for (Index chunk = 0; chunk < resident_count; chunk += kChunkRows) {
        const Index chunk_size = std::min(kChunkRows, resident_count - chunk);
        alignas(64) T g[kTileRows * kChunkRows];
        std::fill(g + count * kChunkRows, g + kTileRows * kChunkRows, T(0));
        for (Index r = 0; r < count; ++r) {
          T* row = g + r * kChunkRows;
          copy_row(grad, first + r, chunk, chunk_size, row);
          p_upstream[r] += sum_vectors<T>(chunk_size, [&](auto slice) PDAVI_LAMBDA { return slice.load(row); });
          for (Index c = 0; c < chunk_size; ++c) q_upstream[worker][chunk + c] += row[c];
        }
        add_weighted_logs(p[0], p_logs, q[chunk], logs + chunk * stride, chunk_size, g, width, stride);
      }
      for (Index r = 0; r < count; ++r)
        write_row_gradient(p[r], p_logs + r * stride, T(p_upstream[r]), from_logits, inverse_scale, grad_streamed,
                           first + r);
      if (has_long_sums && (first + count == end || (first + count - begin) % kRowsPerSum == 0))
        for (Index i = 0; i < resident_count * stride; ++i) totals[i] += std::exchange(logs[i], T(0));
    }
  });

  for_each_partition(resident_thread_count, resident_count, 1, [&](int, Index begin, Index end) {
    for (Index c = begin; c < end; ++c) {
      T* logs = q_totals[0] + c * stride;
      for (int worker = 1; worker < thread_count; ++worker) {
        q_upstream[0][c] += q_upstream[worker][c];
        for (Index k = 0; k < width; k += kLanes<T>)
          store(logs + k, load(logs + k) + load(q_totals[worker] + c * stride + k));
      }
      write_row_gradient(q[c], logs, T(q_upstream[0][c]), from_logits, inverse_scale, grad_resident, c);
    }
  });
}

}  // namespace

void js_divergence_backward(Index max_threads, In grad, In x, In centers, bool from_logits, Out grad_x,
                            Out grad_centers) {
  advise_huge_pages(grad_x);
  advise_huge_pages(grad_centers);
  dispatch_accumulator_type(x, [&](auto zero) {
    using T = decltype(zero);
    if (x.rows >= centers.rows) compute_gradients<T>(max_threads, grad, x, centers, from_logits, grad_x, grad_centers);
    else compute_gradients<T>(max_threads, grad.transposed(), centers, x, from_logits, grad_centers, grad_x);
  });
}

}  // namespace pdavi::PDAVI_ISA
