"""The codebooks of GGUF's IQ1, IQ2 and IQ3 types, as the `gguf` package has them."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def codebook(name: str) -> NDArray[np.int8]:
    """Whole numbers, [entries, 4 or 8 weights]. IQ2 and IQ3 store the signs apart, so theirs are positive.

    IQ1 moves each group up or down by an eighth. Its entries are in eighths, with the upward ones first.
    """
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    values = kind.grid.reshape(kind.grid_shape)
    if name.startswith("IQ1"):
        values = np.concatenate([values + kind.delta, values - kind.delta]) / kind.delta
    return np.asarray(values, np.int8)
