// The first matrix product of every pairwise call: a tile's squared distances or dot products.
#pragma once

#include "cpu/pairwise/packed_rows.h"

namespace pdavi::PDAVI_ISA {

// Fills the tile's row groups in the tile buffer `statistics`, out to full vectors of columns.
template <class T>
void compute_pair_statistics(const PackedRows<T>& rows, const Tile& tile, T* statistics);

}  // namespace pdavi::PDAVI_ISA
