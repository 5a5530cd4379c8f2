// The kernel matrix and its gradient. Without y only the upper triangle is computed.
#include "cpu/operations.h"
#include "cpu/pairwise/batches.h"
#include "cpu/pairwise/gradient_traversal.h"
#include "cpu/streaming.h"

namespace pdavi::PDAVI_ISA {
namespace {

template <class T>
PairDomain make_domain(In x, In y) {
  return y.present ? PairDomain::make_rectangular<T>(x, y) : PairDomain::make_symmetric(x, y);
}

// A tile's rows are far apart in a large matrix, so the hardware prefetcher does not predict the next one.
PDAVI_INLINE void prefetch_later_row(const Matrix& matrix, Index row, Index first, Index count) {
  constexpr Index kPrefetchRows = 8;
  if (matrix.column_stride != 1 || matrix.columns <= 2 * count || row + kPrefetchRows >= matrix.rows) return;
  const char* begin = static_cast<const char*>(matrix.address(row + kPrefetchRows, first));
  for (Index byte = 0; byte < count * matrix.element_bytes(); byte += 64) __builtin_prefetch(begin + byte);
}

// A matrix this large would not stay in the last-level cache, so its stores bypass the caches and load nothing.
bool should_stream(In matrix) {
  constexpr Index kMinStreamedBytes = Index(16) << 20;
  return kCanStream && matrix.dtype == DType::float32 &&
         matrix.rows * matrix.columns * matrix.element_bytes() >= kMinStreamedBytes;
}

template <class T>
void store_block(const Matrix matrix, Index first_row, Index row_count, Index first_column, Index column_count,
                 const T* buffer) {
  const bool is_streamed = should_stream(matrix);
  visit_element(matrix, first_row, first_column, [&](auto* output) PDAVI_LAMBDA {
    for (Index i = 0; i < row_count; ++i, buffer += kTileStride<T>, output += matrix.row_stride) {
      if constexpr (std::is_same_v<T, float> && std::is_same_v<decltype(output), float*>) {
        if (is_streamed) {
          stream_floats(buffer, column_count, output);
          continue;
        }
      }
      prefetch_later_row(matrix, first_row + i, first_column, column_count);
      convert_values(buffer, column_count, output);
    }
  });
}

// Stores the transpose of a tile buffer below the diagonal.
template <class T>
void store_transposed_tile(Out matrix, const Tile& tile, const T* values) {
  constexpr Index lanes = kLanes<T>, stride = kTileStride<T>;
  alignas(64) T buffer[lanes * stride];
  const Index row_count = tile.rows.count;
  for (Index j = 0; j < tile.columns.count; j += lanes) {
    for (Index i = 0; i < row_count; i += lanes) transpose_square(values + i * stride + j, stride, buffer + i, stride);
    store_block(matrix, tile.columns.first + j, std::min(lanes, tile.columns.count - j), tile.rows.first, row_count,
                buffer);
  }
}

// Loads the transpose of the tile's mirror image below the diagonal into a tile buffer.
template <class T>
void load_transposed_tile(In matrix, const Tile& tile, T* output) {
  constexpr Index lanes = kLanes<T>, stride = kTileStride<T>;
  alignas(64) T buffer[lanes * stride];
  for (Index j = 0; j < tile.columns.count; j += lanes) {
    const Index count = tile.is_diagonal() ? std::min(j + lanes, tile.rows.count) : tile.rows.count;
    const T* rows[lanes];
    for (Index r = 0; r < lanes; ++r) {
      const Index row = tile.columns.first + std::min(j + r, tile.columns.count - 1);
      prefetch_later_row(matrix, row, tile.rows.first, count);
      rows[r] = read_row(matrix, row, tile.rows.first, count, buffer + r * stride);
    }
    for_each_vector<T>(0, count, [&](auto slice) PDAVI_LAMBDA {
      Vec<T> square[lanes];
      PDAVI_UNROLL for (int r = 0; r < lanes; ++r)
        square[r] = slice.load(rows[r]);
      transpose(square);
      PDAVI_UNROLL for (int r = 0; r < lanes; ++r)
        store(output + (slice.offset + r) * stride + j, square[r]);
    });
  }
}

template <class T>
void compute_matrix(Index max_threads, In x, In y, const KernelParameters& parameters, Out matrix) {
  if (matrix.rows == 0 || matrix.columns == 0) {
    for (Index kernel = 0; kernel < parameters.count_kernels(0); ++kernel) parameters.resolve_sigma(kernel, NAN);
    return;
  }
  Scratch scratch;
  const PairDomain domain = make_domain<T>(x, y);
  const JointKernel<T> kernel(max_threads, x, y, domain, parameters, kPanels, scratch);
  const TileGrid<T> grid(max_threads, domain, x.columns);
  const KernelEvaluator<T> evaluator(kernel, grid.thread_count, {}, scratch);

  grid.for_each_tile(scratch, [&](int worker, const Tile& tile) {
    const Index row_count = tile.rows.count, column_count = tile.columns.count;
    const Index first_column = tile.columns.first - domain.get_column_offset();
    evaluator.evaluate_tile(worker, tile, [&](const RowGroup& group, const T* values) {
      if (!tile.is_diagonal())
        store_block(matrix, tile.rows.first + group.first_row, group.row_count, first_column, column_count, values);
    });
    T* values = evaluator.get_workspace(worker).tile;
    if (tile.is_diagonal()) {
      mirror_upper_triangle(row_count, values);
      store_block(matrix, tile.rows.first, row_count, first_column, column_count, values);
    } else if (domain.is_symmetric) {
      store_transposed_tile(matrix, tile, values);
    }
    if (should_stream(matrix)) fence_streamed_stores();
  });
}

// The weights are G, or G + Gᵀ without y. A `saved` matrix is the coefficients.
template <class T>
void compute_gradients(Index max_threads, In grad, In saved, In x, In y, const KernelParameters& parameters, Out grad_x,
                       Out grad_y) {
  constexpr Index stride = kTileStride<T>;
  if (grad.rows == 0 || grad.columns == 0) {
    for (const Matrix& output : {grad_x, grad_y})
      std::fill_n(static_cast<char*>(output.data), output.rows * output.columns * output.element_bytes(), 0);
    return;
  }
  Scratch scratch;
  const PairDomain domain = make_domain<T>(x, y);
  // Rounding S to bfloat16, as K and G already are, halves the products' time. That pays where they dominate.
  const bool prefers_pairs = x.columns >= 128 && std::min(grad.rows, grad.columns) >= 32;
  const int layouts = kStrips | (!saved.present ? kPanels : prefers_pairs ? kRowPairs : 0);
  const JointKernel<T> kernel(max_threads, x, y, domain, parameters, layouts, scratch);
  const TileGrid<T> grid(max_threads, domain, x.columns * (saved.present ? 2 : 3));
  const KernelEvaluator<T> evaluator(kernel, grid.thread_count, {0, true, true}, scratch);
  const PerWorker<T> transposed_tiles(scratch, grid.thread_count, domain.is_symmetric ? kTileElements<T> : 0);
  // G + Gᵀ is symmetric, so a transposed G can be read along its contiguous dimension.
  const Matrix upstream = domain.is_symmetric && grad.row_stride < grad.column_stride ? grad.transposed() : grad;

  GradientTraversal<T> traversal(max_threads, grid, scratch);
  traversal.add_output(evaluator, 1, grad_x, grad_y);
  traversal.run([&](int worker, const Tile& tile) {
    const Index first_row = tile.rows.first, first_column = tile.columns.first - domain.get_column_offset();
    alignas(64) T buffer[stride];
    T* coefficients = evaluator.get_workspace(worker).tile;
    T* transposed = domain.is_symmetric ? transposed_tiles[worker] : nullptr;
    if (!saved.present) evaluator.compute_statistics(worker, tile);
    if (transposed) load_transposed_tile(upstream, tile, transposed);
    tile.for_each_row_group<T>([&](const RowGroup& group) {
      if (!saved.present) evaluator.evaluate_row_group(worker, tile, group);
      const Index column = first_column + group.first_column, count = group.column_end - group.first_column;
      for (Index i = group.first_row; i < group.first_row + group.row_count; ++i) {
        prefetch_later_row(upstream, first_row + i, column, count);
        if (saved.present) prefetch_later_row(saved, first_row + i, column, count);
        T* row = coefficients + i * stride + group.first_column;
        const T* weights = read_row(upstream, first_row + i, column, count, buffer);
        const T* mirrored = transposed ? transposed + i * stride + group.first_column : nullptr;
        const T* factors = saved.present ? read_row(saved, first_row + i, column, count, row) : row;
        for_each_vector<T>(0, count, [&](auto slice) PDAVI_LAMBDA {
          const Vec<T> weight = mirrored ? slice.load(weights) + slice.load(mirrored) : slice.load(weights);
          store(row + slice.offset, weight * slice.load(factors));
        });
      }
      if (saved.present) mask_row_group(tile, group, false, coefficients + group.first_row * stride);
    });
    return 0.0;
  });
}

}  // namespace

void kernel_matrix(Index max_threads, In x, In y, const KernelSpec& spec, Out kernel, Out sigmas) {
  advise_huge_pages(kernel);
  for_each_batch_entry(max_threads, x, y, [&](Index entry, Index entry_threads) {
    dispatch_accumulator_type(x, [&](auto zero) {
      compute_matrix<decltype(zero)>(entry_threads, x.get_batch_entry(entry), y.get_batch_entry(entry),
                                     {spec, sigmas, entry}, kernel.get_batch_entry(entry));
    });
  });
}

void kernel_matrix_backward(Index max_threads, In grad, In kernel, In x, In y, const KernelKinds& kinds, In sigmas,
                            Out grad_x, Out grad_y) {
  advise_huge_pages(grad_x);
  advise_huge_pages(grad_y);
  for_each_batch_entry(max_threads, x, y, [&](Index entry, Index entry_threads) {
    dispatch_accumulator_type(x, [&](auto zero) {
      compute_gradients<decltype(zero)>(entry_threads, grad.get_batch_entry(entry), kernel.get_batch_entry(entry),
                                        x.get_batch_entry(entry), y.get_batch_entry(entry), {kinds, sigmas, entry},
                                        grad_x.get_batch_entry(entry), grad_y.get_batch_entry(entry));
    });
  });
}

}  // namespace pdavi::PDAVI_ISA
