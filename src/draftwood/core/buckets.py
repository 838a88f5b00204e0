"""The sizes to which work on a GPU is padded, so that a few CUDA graphs serve all of it."""

from bisect import bisect_left

ROW_BUCKETS = (0, 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_LARGE_STEP = 256


def row_bucket(rows: int) -> int:
    if rows > ROW_BUCKETS[-1]:
        return -(-rows // _LARGE_STEP) * _LARGE_STEP
    return ROW_BUCKETS[bisect_left(ROW_BUCKETS, rows)]


def power_of_two(size: int, least: int = 1) -> int:
    """`size` rounded up to a power of two, and no less than `least`."""
    return max(least, 1 << (size - 1).bit_length()) if size else least
