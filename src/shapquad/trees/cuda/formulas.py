"""The CPU's formulas, compiled from the same source for one number a thread."""

from shapquad.cuda.porting import for_device, in_python
from shapquad.trees import routing, soft_tree

is_at_most = for_device(routing.is_at_most)
with_missing = for_device(routing.with_missing)
locate_code = for_device(routing.locate_code)
is_listed = for_device(routing.is_listed)

# These two do not depend on the row, so NumPy works them out on the host.
presence = in_python(soft_tree.presence)
partner_factors = in_python(soft_tree.partner_factors)
descend = for_device(soft_tree.descend)
ascend = for_device(soft_tree.ascend)
