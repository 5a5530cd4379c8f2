// The Jensen-Shannon kernels for small inputs, which replace the tiled kernels.
#pragma once

#include "kernels.h"

namespace pdavi::cuda {

bool is_small_js(In x, In centers);
void launch_small_js_divergence(Index stream, In x, In centers, bool from_logits, Out divergence);
void launch_small_js_divergence_backward(Index stream, In grad, In x, In centers, bool from_logits, Out grad_x,
                                         Out grad_centers);

}  // namespace pdavi::cuda
