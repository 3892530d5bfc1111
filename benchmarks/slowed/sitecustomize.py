"""Makes a CPU stand in for other hardware, in sampler workers that have this folder on PYTHONPATH.

A pool's labels, which the local runtime ignores, give its seconds for each token and the speed of its link.
"""

import sys
import threading
import time

if any("main('sampler'" in argument for argument in sys.orig_argv):
    from rollwright.sampler import service
    from rollwright.sampler.engine import Sampler
    from rollwright.weights.store import FolderWeightStore

    open_backend, step, get = service._open, Sampler.step, FolderWeightStore.get
    speeds, link = {}, threading.Lock()

    def open_slowed(setup):
        speeds.update({key: float(value) for key, value in setup.pool.labels.items()})
        return open_backend(setup)

    def slowed_step(self):
        started, before = time.monotonic(), self.decoder.tokens_computed
        decoding = sum(bool(sequence.reply) for sequence in self._running.values())
        finished = step(self)
        prefill = max(0, self.decoder.tokens_computed - before - decoding)
        time.sleep(max(0, started + prefill * speeds["prefill"] + decoding * speeds["decode"] - time.monotonic()))
        return finished

    def throttled_get(self, name):
        data = get(self, name)
        with link:
            time.sleep(len(data or b"") / speeds.get("link", float("inf")))
        return data

    service._open, Sampler.step, FolderWeightStore.get = open_slowed, slowed_step, throttled_get
