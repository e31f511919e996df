"""The CPU's formulas, compiled from the same source for one number a thread."""

from shapquad.cuda.porting import for_device
from shapquad.products import centres, factors

add_distance = for_device(factors.add_distance)
scaled_factors = for_device(factors.scaled_factors)
common_factor = for_device(factors.common_factor)
expected_factor = for_device(factors.expected_factor)
lowest_rung = for_device(centres.lowest_rung)
