"""Names for the array types that every layer passes around."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
# A number in a compiled loop. Unsigned positions spare Numba its check for negative ones.
Whole: TypeAlias = int | np.integer[Any]

# Encoded rows, (n_rows, n_columns): a float32 or float64 NumPy array of any order or, for product
# models only, a SciPy CSR array. SciPy has no type stubs, hence Any.
Matrix: TypeAlias = Any
