// The yardstick for a plain pass: read a buffer once, doing nothing else, with prefetching.
#include <stddef.h>
#include <stdint.h>

// Half of a cache line. A vector wider than the registers would be kept on the stack, and read slowly.
typedef uint64_t Half __attribute__((vector_size(32)));

uint64_t read_memory(const Half* halves, size_t lines) {
  Half seen = {0};
  for (size_t i = 0; i < 2 * lines; i += 2) {
    __builtin_prefetch(halves + i + 128, 0, 2);
    seen ^= halves[i] ^ halves[i + 1];
  }
  return seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
}
