"""The few budgets from which every batch, block and table takes its size."""

# The temporary arrays of one step stay in a core's second-level cache if they are no larger.
CACHE_BYTES = 2**20
# One working array of one thread, such as a task's rows or their routed bits.
TASK_BYTES = 16 * 2**20
# The rows and values of one chunk, which are held in up to four layouts at once.
CHUNK_BYTES = 24 * 2**20
# What a solver keeps between chunks and calls, such as its tables.
KEPT_BYTES = 64 * 2**20
# All that a call on two threads takes beside its input, its model and its result.
WORKING_BYTES = 256 * 2**20
# A step this long makes a thread switch negligible, and still lets Ctrl-C through promptly.
STEP_NANOSECONDS = 5e7
