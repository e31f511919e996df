import os

from hypothesis import settings

# Tests run in parallel processes, where the model libraries' own thread pools only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# No deadline: the first example of a test may compile.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
