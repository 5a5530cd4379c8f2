// The size of torch's OpenMP team, which the bindings set for the CPU kernels.
#pragma once

namespace pdavi {

// torch.get_num_threads() at the start of this thread's current call.
inline thread_local int team_size = 1;

}  // namespace pdavi
