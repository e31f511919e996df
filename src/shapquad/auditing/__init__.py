"""One row's values, leaf by leaf, in exact fractions."""
