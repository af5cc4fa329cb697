"""The one lock around scheduling, drivers, pools and writes. Other operations need none."""

import os
import threading

lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock from a thread that does not exist there.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
