// The yardstick for a plain pass: read a buffer once, doing nothing else, with prefetching.
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64)));

uint64_t read_memory(const Line* lines, size_t count) {
  Line seen = {0};
  for (size_t i = 0; i < count; i++) {
    __builtin_prefetch(lines + i + 256, 0, 2);
    seen ^= lines[i];
  }
  return seen[0] ^ seen[1] ^ seen[2] ^ seen[3] ^ seen[4] ^ seen[5] ^ seen[6] ^ seen[7];
}
