// Jensen-Shannon divergence, tiled like a matrix product with a logarithm in place of each multiplication, and the
// pseudo-labels that follow from it. A multiprocessor issues eight other instructions in the time of one logarithm,
// so the tile is sized to need fewer than that for each.
#include "cuda/distributions.h"
#include "cuda/js_small.h"

namespace pdavi::cuda {
namespace {

constexpr int kPanelWidth = 16;  // columns in shared memory at a time
// Threads along the classes, and along the rows.
constexpr int kClassThreads = 8, kRowThreads = kBlockSize / kClassThreads;
// A thread's 4 × 4 outputs take one 16-byte read of shared memory per four logarithms. Inputs that would give fewer
// blocks than this use one output per thread instead, to occupy more multiprocessors.
constexpr Index kTargetBlockCount = 128;

// kRows rows by kPanelWidth columns, stored by column. `self_term` is half of the formulas' M(p, p), term by term.
template <class T, int kRows>
struct alignas(16) Panel {
  // Padded to spread the transposing stores over the banks.
  T mass[kPanelWidth][kRows + 4], self_term[kPanelWidth][kRows + 4];

  // Out-of-range elements get the mass ½, for which every term is 0.
  PDAVI_DEVICE void load_masses(const T* masses, Index first_row, Index rows, Index first_column, Index width) {
    const int column = threadIdx.x % kPanelWidth;
    for (int row = threadIdx.x / kPanelWidth; row < kRows; row += kBlockSize / kPanelWidth) {
      const T value = first_row + row < rows && first_column + column < width
                          ? masses[(first_row + row) * width + first_column + column]
                          : T(0.5);
      mass[column][row] = value;
      self_term[column][row] = compute_half_self_term(value);
    }
  }
};

template <class T, int kTileSize>
PDAVI_KERNEL(2)
compute_divergences_kernel(const T* x, const T* centers, Index rows, Index class_count, Index width, T* result) {
  __shared__ Panel<T, kRowThreads * kTileSize> p;
  __shared__ Panel<T, kClassThreads * kTileSize> q;
  const Index class_tiles = ceil_div(class_count, kClassThreads * kTileSize);
  const Index first_row = blockIdx.x / class_tiles * (kRowThreads * kTileSize),
              first_class = blockIdx.x % class_tiles * (kClassThreads * kTileSize);
  const int i = threadIdx.x / kClassThreads * kTileSize, j = threadIdx.x % kClassThreads * kTileSize;
  T totals[kTileSize * kTileSize] = {};
  for (Index first_column = 0; first_column < width; first_column += kPanelWidth) {
    __syncthreads();
    p.load_masses(x, first_row, rows, first_column, width);
    q.load_masses(centers, first_class, class_count, first_column, width);
    __syncthreads();
    // Subtracting term by term, and summing in two levels, keeps the rounding errors small.
    T partial_sums[kTileSize * kTileSize] = {};
#pragma unroll(sizeof(T) == 4 ? 4 : 1)
    for (int k = 0; k < kPanelWidth; ++k) {
#pragma unroll
      for (int n = 0; n < kTileSize * kTileSize; ++n) {
        const int row = i + n / kTileSize, center = j + n % kTileSize;
        partial_sums[n] += formulas::compute_mixture_term<Math>(p.mass[k][row], q.mass[k][center]) -
                           (p.self_term[k][row] + q.self_term[k][center]);
      }
    }
#pragma unroll
    for (int n = 0; n < kTileSize * kTileSize; ++n) totals[n] += partial_sums[n];
  }
  const DivergenceFinalizer<T> divergence(width);
#pragma unroll
  for (int n = 0; n < kTileSize * kTileSize; ++n) {
    const Index row = first_row + i + n / kTileSize, center = first_class + j + n % kTileSize;
    if (row < rows && center < class_count) result[row * class_count + center] = divergence(totals[n]);
  }
}

template <class T>
void launch_divergences(Index stream, const MassBuffer<T>& masses, Index rows, T* result) {
  constexpr int kTileSize = 16 / sizeof(T);
  const auto count_blocks = [&](int tile_size) {
    return ceil_div(rows, kRowThreads * tile_size) * ceil_div(masses.class_count, kClassThreads * tile_size);
  };
  const bool use_large_tiles = count_blocks(kTileSize) >= kTargetBlockCount;
  launch_kernel(use_large_tiles ? compute_divergences_kernel<T, kTileSize> : compute_divergences_kernel<T, 1>,
                count_blocks(use_large_tiles ? kTileSize : 1), stream, masses.get_x(), masses.get_centers(), rows,
                masses.class_count, masses.width, result);
}

// One warp per row. Replaces the row's divergences with its class probabilities, or with zeros below `threshold`.
template <class T>
PDAVI_KERNEL(2)
label_rows_kernel(T* divergences, Index rows, Index class_count, Setting temperature, Setting threshold, Index* labels,
                  T* confidence) {
  const Index row = get_global_warp_index();
  if (row >= rows) return;
  T* values = divergences + row * class_count;
  T min_divergence = INFINITY;
  Index label = 0;
  for (Index center = get_lane_index(); center < class_count; center += kWarpSize)
    if (values[center] < min_divergence) min_divergence = values[center], label = center;
  const T nearest = reduce_min(kWarpSize, min_divergence);
  label = reduce_group(kWarpSize, min_divergence == nearest ? label : class_count,
                       [](Index a, Index b) { return a < b ? a : b; });

  const T rate = T(formulas::compute_similarity_rate(load_setting<double>(temperature, 0)));
  T total = 0;
  for (Index center = get_lane_index(); center < class_count; center += kWarpSize)
    total += values[center] = Math::exp2((nearest - values[center]) * rate);
  const T max_probability = 1 / reduce_sum(kWarpSize, total);
  const T mass_scale = max_probability >= load_setting<T>(threshold, 0) ? max_probability : max_probability * 0;
  for (Index center = get_lane_index(); center < class_count; center += kWarpSize) values[center] *= mass_scale;
  if (get_lane_index() == 0) labels[row] = label, confidence[row] = max_probability;
}

// One thread per column. Block (p, stripe) sums rows p, p + `partition_count`, ... into row p of `sums`.
template <class From, class To>
PDAVI_KERNEL(2)
sum_columns_kernel(const From* values, Index rows, Index columns, Index partition_count, bool accumulate, To* sums) {
  const Index partition = blockIdx.x % partition_count,
              column = blockIdx.x / partition_count * kBlockSize + threadIdx.x;
  if (column >= columns) return;
  double sum = accumulate ? sums[partition * columns + column] : 0;
#pragma unroll 8
  for (Index row = partition; row < rows; row += partition_count) sum += values[row * columns + column];
  sums[partition * columns + column] = To(sum);
}

constexpr Index kChunkElements = 1 << 24;  // masses and divergences of the rows that `pseudo_label` takes at a time
constexpr Index kMaxPartitions = 256, kMinPartitionRows = 128;

}  // namespace

void js_divergence(Index stream, In x, In centers, bool from_logits, Out divergence) {
  if (is_small_js(x, centers)) return launch_small_js_divergence(stream, x, centers, from_logits, divergence);
  dispatch_accumulator_type(x, [&](auto zero) {
    using T = decltype(zero);
    const MassBuffer<T> masses(centers, x.rows);
    masses.compute(stream, x, centers, from_logits);
    launch_divergences(stream, masses, x.rows, static_cast<T*>(divergence.data));
  });
}

void pseudo_label(Index stream, In x, In centers, const Setting& temperature, const Setting& threshold, Out labels,
                  Out confidence, Out class_mass) {
  dispatch_accumulator_type(x, [&](auto zero) {
    using T = decltype(zero);
    const Index class_count = centers.rows, stripe_count = ceil_div(class_count, kBlockSize);
    const Index chunk_rows = std::min(x.rows, std::max<Index>(kChunkElements / (class_count + x.columns), 1));
    const Index partition_count = std::min(ceil_div(chunk_rows, kMinPartitionRows), kMaxPartitions);
    const MassBuffer<T> masses(centers, chunk_rows);
    const ScratchBuffer<T> divergences(chunk_rows * class_count);
    const ScratchBuffer<double> sums(partition_count * class_count);
    for (Index first_row = 0; first_row < x.rows; first_row += chunk_rows) {
      const Index rows = std::min(chunk_rows, x.rows - first_row);
      masses.compute(stream, x.row_range(first_row, rows), centers, true);
      launch_divergences(stream, masses, rows, divergences.get());
      launch_kernel(label_rows_kernel<T>, ceil_div(rows, kWarpsPerBlock), stream, divergences.get(), rows, class_count,
                    temperature, threshold, static_cast<Index*>(labels.data) + first_row,
                    static_cast<T*>(confidence.data) + first_row);
      launch_kernel(sum_columns_kernel<T, double>, partition_count * stripe_count, stream, divergences.get(), rows,
                    class_count, partition_count, first_row > 0, sums.get());
    }
    launch_kernel(sum_columns_kernel<double, T>, stripe_count, stream, sums.get(), partition_count, class_count, 1,
                  false, static_cast<T*>(class_mass.data));
  });
}

}  // namespace pdavi::cuda
