#include "cpu/pairwise/gradient_accumulator.h"

namespace pdavi::PDAVI_ISA {
namespace {

// Adds the product of the tile buffer `coefficients` and the rows of `sources` to the sums of `targets`, in the strip
// that starts at `column`.
template <class T, int Vectors, bool IsTransposed, ProductForm Form>
__attribute__((noinline)) void add_strip(const PackedRows<T>& rows, const T* coefficients, RowBlock targets,
                                         RowBlock sources, Index column, const StripMatrix<T>& all_sums) {
  constexpr Index lanes = kLanes<T>, stride = Vectors * lanes;
  constexpr Index row_stride = IsTransposed ? 1 : kTileStride<T>, step = IsTransposed ? kTileStride<T> : 1;
  // The direct form keeps the target rows in registers too.
  constexpr int tile_rows = std::max(kRegisterTileRows<T, Vectors> / (Form == ProductForm::direct ? 2 : 1), 2);
  constexpr bool is_paired = Form == ProductForm::bfloat16_pairs;
  const Index depth = is_paired ? divide_up(sources.count, 2) : sources.count;
  const T* source_rows = is_paired ? rows.row_pairs.get_address(sources.first / 2, column)
                                   : rows.strips.get_address(sources.first, column);
  const T* target_rows = rows.strips.get_address(targets.first, column);
  T* sums = all_sums.get_address(targets.first, column);
  for (Index i = 0; i < targets.count; i += tile_rows, target_rows += tile_rows * stride, sums += tile_rows * stride) {
    PDAVI_UNROLL for (Index offset = 0; offset < tile_rows * stride; offset += 64 / sizeof(T))
      __builtin_prefetch(sums + offset, 1);
    multiply_register_tile<T, Vectors, row_stride, step, tile_rows>(
        depth, coefficients + i * row_stride, source_rows, lanes, stride,
        [&](Vec<T> sum, Vec<T> coefficient, Vec<T> source, int r, int v) PDAVI_LAMBDA {
          if (Form == ProductForm::direct)
            return sum + coefficient * (source - load(target_rows + r * stride + v * lanes));
          return add_pair_term<Form>(sum, coefficient, source);
        },
        [&](int r, int v, Vec<T> sum)
            PDAVI_LAMBDA { store(sums + r * stride + v * lanes, load(sums + r * stride + v * lanes) + sum); });
  }
}

template <ProductForm Form, class T>
void add_products(const PackedRows<T>& rows, const T* coefficients, const Tile& tile, bool is_transposed,
                  const StripMatrix<T>& sums) {
  sums.for_each_strip([&](Index column, auto vectors) {
    if (is_transposed) add_strip<T, vectors, true, Form>(rows, coefficients, tile.columns, tile.rows, column, sums);
    else add_strip<T, vectors, false, Form>(rows, coefficients, tile.rows, tile.columns, column, sums);
  });
}

// Rounds a tile buffer to bfloat16 in place, so that its row sums match its products.
[[maybe_unused]] void round_to_bfloat16(const Tile& tile, float* buffer) {
  for (float* row = buffer; row < buffer + tile.rows.count * kTileStride<float>; row += kTileStride<float>)
    for (Index j = 0; j < tile.columns.count; j += kLanes<float>)
      store(row + j, BFloat16::widen(BFloat16::narrow(load(row + j))));
}

// Packs a rounded tile buffer two to a lane, along the dimension that the product sums over.
[[maybe_unused]] void pack_bfloat16_pairs(const Tile& tile, bool is_transposed, const float* source,
                                          float* destination) {
  constexpr Index stride = kTileStride<float>;
  if (is_transposed) return interleave_rows(source, tile.rows.count, tile.columns.count, stride, destination);
  for (Index i = 0; i < tile.rows.count; ++i)
    convert_values(source + i * stride, round_up(tile.columns.count, kLanes<float>),
                   reinterpret_cast<BFloat16*>(destination + i * stride));
}

}  // namespace

template <class T>
GradientAccumulator<T>::GradientAccumulator(Index max_threads, const KernelEvaluator<T>& evaluator, Index layer,
                                            Scratch& scratch)
    : evaluator_(evaluator),
      layer_(layer),
      rows_(evaluator.kernel.layers[layer].rows),
      thread_count_(choose_thread_count(max_threads, double(rows_.padded_row_count) * (10 + rows_.width / 4.0))),
      sums_(rows_.padded_row_count, rows_.width, scratch),
      coefficient_sums_(scratch.allocate_zeros<double>(rows_.padded_row_count)),
      marginal_sums_(scratch, evaluator.thread_count, 1),
      row_buffers_(scratch, thread_count_, kLanes<T> * rows_.stride),
      paired_tiles_(scratch, evaluator.thread_count, rows_.row_pairs.data ? kTileElements<T> : 0) {
  for_each_partition(thread_count_, rows_.padded_row_count, 1, [&](int, Index begin, Index end) {
    std::fill(sums_.data + begin * sums_.padded_width, sums_.data + end * sums_.padded_width, T(0));
  });
}

template <class T>
bool GradientAccumulator<T>::subtracts_row_sums() const {
  return rows_.form == ProductForm::centered || rows_.form == ProductForm::bfloat16_pairs;
}

template <class T>
void GradientAccumulator<T>::prepare_tile(int worker, const Tile& tile) const {
  const LayerWorkspace<T>& workspace = evaluator_.get_workspace(worker, layer_);
  for (ClosePair<T>* pair = workspace.close_pairs; pair < workspace.close_pairs + workspace.close_pair_count; ++pair)
    pair->coefficient = std::exchange(workspace.tile[pair->row * kTileStride<T> + pair->column], T(0));
  if constexpr (kHasBFloat16Pairs<T>)
    if (rows_.row_pairs.data) round_to_bfloat16(tile, workspace.tile);
  if (subtracts_row_sums()) {
    marginal_sums_[worker]->clear(tile);
    tile.for_each_row_group<T>([&](const RowGroup& group) {
      marginal_sums_[worker]->add_row_group(group, workspace.tile + group.first_row * kTileStride<T>);
    });
  }
  if (tile.is_diagonal()) mirror_upper_triangle(tile.rows.count, workspace.tile);
}

template <class T>
void GradientAccumulator<T>::add_tile(int worker, const Tile& tile, bool is_transposed) const {
  const LayerWorkspace<T>& workspace = evaluator_.get_workspace(worker, layer_);
  if (rows_.row_pairs.data) {
    if constexpr (kHasBFloat16Pairs<T>) {
      pack_bfloat16_pairs(tile, is_transposed, workspace.tile, paired_tiles_[worker]);
      add_products<ProductForm::bfloat16_pairs>(rows_, paired_tiles_[worker], tile, is_transposed, sums_);
    }
  } else if (rows_.form == ProductForm::direct) {
    add_products<ProductForm::direct>(rows_, workspace.tile, tile, is_transposed, sums_);
  } else {
    add_products<ProductForm::dot_product>(rows_, workspace.tile, tile, is_transposed, sums_);
  }
  if (subtracts_row_sums()) marginal_sums_[worker]->add_to_totals(tile, is_transposed, coefficient_sums_);
  if (!is_transposed) add_close_pairs(workspace, tile, false);
  if (is_transposed || tile.is_diagonal()) add_close_pairs(workspace, tile, true);
}

template <class T>
void GradientAccumulator<T>::add_close_pairs(const LayerWorkspace<T>& workspace, const Tile& tile,
                                             bool is_transposed) const {
  for (const ClosePair<T>* pair = workspace.close_pairs; pair < workspace.close_pairs + workspace.close_pair_count;
       ++pair) {
    Index target = tile.rows.first + pair->row, source = tile.columns.first + pair->column;
    if (is_transposed) std::swap(target, source);
    const StripMatrix<T> sums = sums_;
    const T coefficient = pair->coefficient;
    for_each_difference(rows_, target, source, workspace.row_buffer, [&](auto slice, Vec<T> difference) PDAVI_LAMBDA {
      T* address = sums.get_address(target, slice.offset);
      store(address, load(address) + coefficient * difference);
    });
  }
}

template <class T>
void GradientAccumulator<T>::write_gradient(Index first_row, double factor, Out output) const {
  if (output.rows == 0) return;
  const KernelLayer<T>& layer = evaluator_.kernel.layers[layer_];
  const Matrix columns = output.column_range(layer.first_column, rows_.width);
  factor *= layer.mixture.gradient_factor * rows_.scale;
  for_each_partition(thread_count_, output.rows, kLanes<T>, [&](int worker, Index begin, Index end) {
    const T scale = T(factor);
    const Index width = rows_.width;
    for (Index row = begin; row < end; row += kLanes<T>) {
      const Index count = std::min<Index>(kLanes<T>, end - row);
      T* const results = get_row_pointer(columns, row, 0, row_buffers_[worker]);
      const bool is_buffered = results == row_buffers_[worker];
      const Index stride = is_buffered ? rows_.stride : columns.row_stride;
      const double* coefficient_sums = coefficient_sums_ + first_row + row;
      sums_.for_each_strip([&](Index column, auto vectors) PDAVI_LAMBDA {
        const T *sums = sums_.get_address(first_row + row, column),
                *values = rows_.strips.get_address(first_row + row, column);
        const Index strip_width = std::min<Index>(vectors * kLanes<T>, width - column);
        for (Index r = 0; r < count; ++r, sums += vectors * kLanes<T>, values += vectors * kLanes<T>) {
          const T coefficient_sum = T(coefficient_sums[r]);
          for_each_vector<T>(0, strip_width, [&](auto slice) PDAVI_LAMBDA {
            slice.store(results + r * stride + column,
                        (load(sums + slice.offset) - coefficient_sum * load(values + slice.offset)) * scale);
          });
        }
      });
      for (Index r = 0; is_buffered && r < count; ++r) store_row(columns, row + r, 0, width, results + r * stride);
    }
  });
}

template class GradientAccumulator<float>;
template class GradientAccumulator<double>;

}  // namespace pdavi::PDAVI_ISA
