// a bᵀ in float32, for any strides. A band of a stays in the L2 cache while strips of b stream through the L1 cache.
#include <array>

#include "cpu/memory.h"
#include "cpu/operations.h"
#include "cpu/register_tile.h"
#include "cpu/threads.h"

namespace pdavi::PDAVI_ISA {
namespace {

constexpr Index kFloatLanes = kLanes<float>, kCacheLineFloats = 64 / sizeof(float);
constexpr Index kTileRows = kProductRows<float>, kStripRows = kProductVectors * kFloatLanes;
constexpr Index kBandRows = 512, kBlockDepth = 256;

// Addresses to prefetch, one for each step of a tile: a strip's cache lines, and padding for the last tile.
using PrefetchList = std::array<const void*, kBlockDepth*(divide_up(kStripRows, kCacheLineFloats) + 1)>;

Matrix get_block(In matrix, Index row, Index rows, Index column) {
  return matrix.row_range(row, std::min(rows, matrix.rows - row))
      .column_range(column, std::min(kBlockDepth, matrix.columns - column));
}

// Writes the block column by column, padded with zeros to `Rows`. It may write one vector past the end.
template <Index Rows>
void pack_block(In block, float* output) {
  constexpr Index loaded_rows = std::min(Rows, kFloatLanes);
  const float* source = static_cast<const float*>(block.data);
  Index k = 0;
  if (block.rows == Rows && block.row_stride == 1) {
    for (; k < block.columns; ++k)
      std::memcpy(output + k * Rows, source + k * block.column_stride, Rows * sizeof(float));
  } else if (block.rows == Rows && block.column_stride == 1) {
    for (; k + kFloatLanes <= block.columns; k += kFloatLanes) {
      for (Index first = 0; first < Rows; first += kFloatLanes) {
        Vec<float> square[kFloatLanes] = {};
        PDAVI_UNROLL for (Index r = 0; r < loaded_rows; ++r)
          square[r] = load(source + (first + r) * block.row_stride + k);
        transpose(square);
        PDAVI_UNROLL for (Index i = 0; i < kFloatLanes; ++i)
          store(output + (k + i) * Rows + first, square[i]);
      }
    }
  }
  for (; k < block.columns; ++k)
    for (Index r = 0; r < Rows; ++r)
      output[k * Rows + r] = r < block.rows ? source[r * block.row_stride + k * block.column_stride] : 0;
}

Index list_cache_lines(Matrix strip, PrefetchList& lines) {
  if (strip.column_stride != 1) strip = strip.transposed();
  Index count = 0;
  for (Index row = 0; row < strip.rows; ++row)
    for (Index column = 0; column < strip.columns; column += kCacheLineFloats)
      lines[count++] = strip.address(row, column);
  return count;
}

template <bool Accumulate>
__attribute__((noinline)) void multiply_full_tile(Index depth, const float* left, const float* right,
                                                  const void* const* prefetch_addresses, float* output, Index stride) {
  PDAVI_UNROLL for (Index r = 0; r < kTileRows; ++r) {
    PDAVI_UNROLL for (Index column = 0; column < kStripRows; column += kCacheLineFloats)
      __builtin_prefetch(output + r * stride + column, 1);
  }
  multiply_register_tile<float, kProductVectors, 1, kTileRows>(
      depth, left, right, kFloatLanes, kStripRows,
      [&](Vec<float> sum, Vec<float> a, Vec<float> b, int r, int v) PDAVI_LAMBDA {
        if (r == 0 && v == 0) __builtin_prefetch(*prefetch_addresses++, 0, 2);
        return sum + a * b;
      },
      [&](int r, int v, Vec<float> sum) PDAVI_LAMBDA {
        float* slice = output + r * stride + v * kFloatLanes;
        store(slice, Accumulate ? sum + load(slice) : sum);
      });
}

void multiply_tile(Index depth, const float* left, const float* right, const void* const* prefetch_addresses,
                   bool accumulate, Out products) {
  float* output = static_cast<float*>(products.data);
  const Index stride = products.row_stride;
  if (products.rows == kTileRows && products.columns == kStripRows)
    return (accumulate ? multiply_full_tile<true> : multiply_full_tile<false>)(depth, left, right, prefetch_addresses,
                                                                               output, stride);
  float full_tile[kTileRows][kStripRows];
  multiply_full_tile<false>(depth, left, right, prefetch_addresses, full_tile[0], kStripRows);
  for (Index r = 0; r < products.rows; ++r, output += stride)
    for (Index c = 0; c < products.columns; ++c) output[c] = accumulate ? output[c] + full_tile[r][c] : full_tile[r][c];
}

// Adds one block of columns to a band of the products. With few rows in a, loading b is the bottleneck unless it is
// prefetched.
void add_column_block(In a, In b, Index first_column, float* left, float* right, Out products) {
  const Index depth = std::min(kBlockDepth, a.columns - first_column);
  for (Index i = 0; i < a.rows; i += kTileRows)
    pack_block<kTileRows>(get_block(a, i, kTileRows, first_column), left + i * depth);
  PrefetchList lines{};
  for (Index j = 0; j < b.rows; j += kStripRows) {
    const Matrix strip = get_block(b, j, kStripRows, first_column);
    pack_block<kStripRows>(strip, right);
    const bool is_last = j + kStripRows >= b.rows;
    const Index count =
        list_cache_lines(get_block(b, is_last ? 0 : j + kStripRows, kStripRows, first_column + is_last * depth), lines);
    for (Index i = 0, prefetched_count = 0; i < a.rows;
         i += kTileRows, prefetched_count = std::min(count, prefetched_count + depth))
      multiply_tile(depth, left + i * depth, right, &lines[prefetched_count], first_column > 0,
                    products.row_range(i, std::min(kTileRows, a.rows - i)).column_range(j, strip.rows));
  }
}

}  // namespace

void row_products(Index max_threads, In a, In b, Out products) {
  const int thread_count = choose_thread_count(max_threads, double(a.rows * b.rows) * a.columns / (2 * kFloatLanes));
  Scratch scratch;
  const PerWorker<float> left(scratch, thread_count, kBandRows * kBlockDepth + kFloatLanes);
  const PerWorker<float> right(scratch, thread_count, kStripRows * kBlockDepth);
  const auto multiply = [&](int worker, In a_part, In b_part, Out products_part) {
    for (Index band = 0; band < a_part.rows; band += kBandRows) {
      const Index rows = std::min(kBandRows, a_part.rows - band);
      for (Index first_column = 0; first_column < a.columns; first_column += kBlockDepth)
        add_column_block(a_part.row_range(band, rows), b_part, first_column, left[worker], right[worker],
                         products_part.row_range(band, rows));
    }
  };
  const bool partitions_a = a.rows > b.rows;  // every thread packs all of the other matrix
  for_each_partition(thread_count, partitions_a ? a.rows : b.rows, partitions_a ? kTileRows : kStripRows,
                     [&](int worker, Index i, Index end) {
                       if (partitions_a) multiply(worker, a.row_range(i, end - i), b, products.row_range(i, end - i));
                       else if (end > i)
                         multiply(worker, a, b.row_range(i, end - i), products.column_range(i, end - i));
                     });
}

}  // namespace pdavi::PDAVI_ISA
