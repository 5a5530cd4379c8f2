// Independent multiply-adds in registers: the most arithmetic that a core can do. limits.py compiles and times it.
typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

// Executes `step_count` · SUM_COUNT vector multiply-adds on each of `thread_count` threads.
extern "C" float run_multiply_adds(int thread_count, int step_count, float factor) {
  float total = 0;
#pragma omp parallel num_threads(thread_count) reduction(+ : total)
  {
    Vector sums[SUM_COUNT];
    for (int index = 0; index < SUM_COUNT; ++index) sums[index] = Vector{} + float(index);
    for (int step = 0; step < step_count; ++step) {
#pragma GCC unroll 32
      for (int index = 0; index < SUM_COUNT; ++index) sums[index] = sums[index] * factor + factor;
    }
    for (const Vector& sum : sums)
      for (int lane = 0; lane < VECTOR_BYTES / 4; ++lane) total += sum[lane];
  }
  return total;
}
