"""torch's tracers keep their state in globals, so threads take turns with them."""

import threading

tracers_turn = threading.RLock()
