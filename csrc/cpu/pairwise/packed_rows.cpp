#include "cpu/pairwise/packed_rows.h"

#include <cmath>

#include "cpu/pairwise/close_pairs.h"

namespace pdavi::PDAVI_ISA {
namespace {

// Writes one row to `destination`, and returns lanes that sum to its squared norm.
template <class T>
PDAVI_INLINE Vec<T> pack_row(const PackedRows<T>& rows, Index row, const T* center, T* destination) {
  Vec<T> squares{};
  if (rows.inputs.is_padding(row)) {
    std::fill_n(destination, rows.stride, T(0));
    return squares;
  }
  const T* values = rows.inputs.read(row, destination);
  const T scale = T(rows.scale);
  const bool is_centered = rows.form == ProductForm::centered;
  for_each_vector<T>(0, rows.width, [&](auto slice) PDAVI_LAMBDA {
    const Vec<T> value = (is_centered ? slice.load(values) - slice.load(center) : slice.load(values)) * scale;
    store(destination + slice.offset, value);
    squares += value * value;
  });
  return squares;
}

// Transposes one vector length of rows into the panel of `first_row`.
template <ProductForm Form, class T>
void pack_panel(const PackedRows<T>& rows, Index first_row, const T* group) {
  constexpr int lanes = kLanes<T>;
  const Index depth = rows.depth, stride = rows.stride;
  // The norms are summed in the order of the tile product, so that the distance between equal rows is exactly 0.
  T* panel = rows.panels + first_row * depth;
  Vec<T> total{}, sum{};
  for (Index k = 0; k < depth; k += lanes) {
    Vec<T> square[lanes];
    PDAVI_UNROLL for (int r = 0; r < lanes; ++r)
      square[r] = load(group + r * stride + k);
    transpose(square);
    PDAVI_UNROLL for (int column = 0; column < lanes; ++column) {
      if (k + column < depth) store(panel + (k + column) * lanes, square[column]);
      sum = add_pair_term<Form>(sum, square[column], square[column]);
    }
    if ((k + lanes) % kMaxDepth == 0) total += std::exchange(sum, Vec<T>{});
  }
  store(rows.squared_norms + first_row, total + sum);
}

// Copies a contiguous bfloat16 row without widening it.
template <class T>
void copy_bfloat16_row(const PackedRows<T>& rows, Index row, T* destination) {
  if (rows.inputs.is_padding(row)) return void(std::fill_n(destination, rows.depth, T(0)));
  std::fill_n(destination + rows.depth - kLanes<T>, kLanes<T>, T(0));
  const Matrix& source = rows.inputs.get_source(row);
  std::memcpy(destination, source.address(rows.inputs.get_source_row(row), 0), rows.width * source.element_bytes());
}

// Packs each two vectors of floats that are exact in bfloat16 into one, in place.
template <class T>
void interleave_columns(Index width, T* row) {
  for (Index k = 0; k < width; k += 2 * kLanes<T>) {
    const Words second = k + kLanes<T> < width ? Words(load(row + k + kLanes<T>)) : Words{};
    store(row + k / 2, Vec<T>(Words(load(row + k)) | second >> 16));
  }
}

// Packs one vector length of rows in every layout, and returns their squared norms.
template <class T>
Vec<T> pack_row_group(const PackedRows<T>& rows, Index first_row, const T* center, bool copy_as_stored, T* buffer) {
  const Index stride = rows.stride;
  const bool is_paired = kHasBFloat16Pairs<T> && rows.form == ProductForm::bfloat16_pairs;
  if (is_paired && copy_as_stored) {
    for (Index r = 0; r < kLanes<T>; ++r) copy_bfloat16_row(rows, first_row + r, buffer + r * stride);
  } else {
    Vec<T> squares[kLanes<T>];
    for (Index r = 0; r < kLanes<T>; ++r) squares[r] = pack_row(rows, first_row + r, center, buffer + r * stride);
    if (rows.strips.data) rows.strips.set_rows(first_row, kLanes<T>, buffer, stride);
    if (is_paired && rows.row_pairs.data) {
      interleave_rows(buffer, kLanes<T>, rows.width, stride, buffer);
      rows.row_pairs.set_rows(first_row / 2, kLanes<T> / 2, buffer, stride);
    }
    if (!rows.panels) return sum_each_vector(squares);
    if (!is_paired) pack_panel<ProductForm::centered>(rows, first_row, buffer);
    else
      for (Index r = 0; r < kLanes<T>; ++r) interleave_columns(rows.width, buffer + r * stride);
  }
  if (is_paired) pack_panel<ProductForm::bfloat16_pairs>(rows, first_row, buffer);
  return load(rows.squared_norms + first_row);
}

}  // namespace

template <class T>
PackedRows<T>::PackedRows(Index max_threads, const ConcatenatedInputs& inputs, const PairDomain& domain,
                          const T* center, const AccuracyRequirements& requirements, int layouts, Scratch& scratch)
    : inputs(inputs),
      width(inputs.x.columns),
      padded_row_count(round_up(inputs.y_offset + inputs.y.rows, kLanes<T>)),
      stride(get_padded_stride<T>(width)) {
  constexpr int kMaxExponent = std::numeric_limits<T>::max_exponent - 2;
  const int exponent = std::isfinite(requirements.unit_length) ? std::ilogb(requirements.unit_length) : 0;
  const bool can_pair = (layouts & (kPanels | kRowPairs)) && !requirements.is_dot_product &&
                        !requirements.has_distance_terms && can_multiply_bfloat16_pairs<T>(inputs.x);
  const bool copy_as_stored = can_pair && layouts == kPanels && std::abs(exponent) < 20 &&
                              inputs.x.column_stride == 1 && (inputs.y.rows == 0 || inputs.y.column_stride == 1);
  scale = copy_as_stored ? 1 : std::ldexp(1.0, -std::clamp(exponent, -kMaxExponent, kMaxExponent));
  if (layouts & kStrips) strips = {padded_row_count, width, scratch};
  if ((layouts & kRowPairs) && can_pair) row_pairs = {padded_row_count / 2, width, scratch};
  if (layouts & kPanels) {
    panels = scratch.allocate<T>(padded_row_count * width);
    squared_norms = scratch.allocate<T>(padded_row_count);
  }
  const int thread_count = choose_thread_count(max_threads, double(padded_row_count) * (20 + width / 2.0));
  const PerWorker<T> buffers(scratch, thread_count, kLanes<T> * stride);
  // At a norm of 4σ the rounding error of a smooth kernel's argument nears half of float32's error bound.
  const double max_norm = 4 * requirements.smooth_sigma * scale;
  const T max_squared_norm = T(formulas::clamp_max<double>(max_norm * max_norm, std::numeric_limits<T>::max() / 8));

  // Returns false, with the packing incomplete, if the form subtracts norms and one is too large or NaN.
  const auto try_form = [&](ProductForm candidate) {
    form = candidate;
    depth = form == ProductForm::bfloat16_pairs ? round_up(width, 2 * kLanes<T>) / 2 : width;
    const bool subtracts_norms = form == ProductForm::bfloat16_pairs || form == ProductForm::centered;
    std::atomic<bool> is_accurate{true};
    for_each_partition(thread_count, padded_row_count, kLanes<T>, [&](int worker, Index begin, Index end) {
      for (Index first_row = begin; first_row < end && is_accurate; first_row += kLanes<T>) {
        const Vec<T> norms = pack_row_group(*this, first_row, center, copy_as_stored, buffers[worker]);
        if (subtracts_norms && sum_lanes(norms <= max_squared_norm) != -kLanes<T>) is_accurate = false;
      }
    });
    return bool(is_accurate);
  };

  if (can_pair && try_form(ProductForm::bfloat16_pairs)) return;
  row_pairs = {};
  if (!requirements.is_dot_product && try_form(ProductForm::centered)) {
    if (!requirements.has_distance_terms) return;
    close_pair_ratio = choose_close_pair_ratio(*this, requirements.distance_sigma);
    if (!has_many_close_pairs(*this, domain, buffers[0])) return;
    close_pair_ratio = 0;
  }
  try_form(requirements.is_dot_product ? ProductForm::dot_product : ProductForm::direct);
}

template struct PackedRows<float>;
template struct PackedRows<double>;

}  // namespace pdavi::PDAVI_ISA
