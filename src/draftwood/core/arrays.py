"""Names for array types."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.floating[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = Any  # NumPy's on the host and PyTorch's on a device: see `ArrayOps`

# [rows, width], on a back end's device and in its array type. Outside the back end, only index its rows.
Activations: TypeAlias = Any
