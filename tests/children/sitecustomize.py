"""Python runs this as each of the tests' child processes starts.

Collections, while torch is imported and at exit, would take a third of a child's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
