// A sum of kernels of one statistic tile. Only this class calls the formulas, and it reads only their traits.
#pragma once

#include "cpu/memory.h"
#include "cpu/pairwise/packed_rows.h"
#include "formulas/kernels.h"

namespace pdavi::PDAVI_ISA {

template <class T>
struct KernelTerm {
  formulas::KernelKind kind;
  double sigma;
  double exact_rate;  // t over the statistic of the scaled rows
  T rate;
  T weight;       // of f′(t), or of f(t) for an exponential kind, in the coefficient
  int squarings;  // if not 0, f(t) is the previous term's squared so many times
};

// The gradient of k(a, b) by the scaled row a is `gradient_factor` · c · (b - a), or `gradient_factor` · c · b for a
// kernel of dot products. c is the pair's coefficient. For one exponential kernel of squared distances it is k(a, b).
template <class T>
class KernelMixture {
 public:
  double gradient_factor;

  // `terms` has each kind and σ set, and is reordered and completed here. `scale` is that of the packed rows.
  KernelMixture(KernelTerm<T>* terms, Index term_count, double scale, Index width);

  static AccuracyRequirements compute_requirements(const KernelTerm<T>* terms, Index term_count,
                                                   double mean_squared_distance);

  // `statistic` is a squared distance or a dot product of scaled rows.
  double compute_value(double statistic) const;

  // Writes each pair's value minus `shift` to `values` and, unless it is null, its coefficient to `coefficients`. All
  // three arrays are a row group of a tile buffer, and either output may be `statistics`.
  void evaluate(const RowGroup& group, const T* statistics, T shift, T* values, T* coefficients) const;

 private:
  const KernelTerm<T>*terms_, *terms_end_;
};

}  // namespace pdavi::PDAVI_ISA
