"""The order in which a sampler and a learner get one device."""

import sys
import threading
import time

import pytest

from rollwright.model.arbiter import DeviceArbiter


class Scripted:
    """The sampler and the learner at once. It ends the arbiter when both have nothing left."""

    def __init__(self, steps, micro_batches, urgent=False):
        self.steps, self.micro_batches, self.finishing = steps, micro_batches, urgent
        self.log, self.times, self.after_work = [], [], lambda: None
        self.arbiter = DeviceArbiter()
        self.arbiter.sampler = self.arbiter.learner = self

    busy = property(lambda self: self.steps > 0)
    has_work = property(lambda self: self.micro_batches > 0)
    urgent = property(lambda self: self.finishing and self.has_work)

    def step(self):
        self.steps -= 1
        self._record("step")

    def work(self):
        self.micro_batches -= 1
        self.after_work()
        self._record("learn")

    def request(self):
        self.steps += 1

    def run(self):
        with pytest.raises(SystemExit):
            self.arbiter.serve()
        return self.log

    def _record(self, what):
        self.log.append(what)
        self.times.append(time.monotonic())
        if not (self.busy or self.has_work):
            sys.exit()


def test_the_sampler_goes_first_and_the_learner_waits_out_a_short_pause():
    device = Scripted(steps=2, micro_batches=1)
    assert device.run() == ["step", "step", "learn"]
    assert device.times[2] - device.times[1] > 0.04


def test_a_request_waits_for_one_micro_batch_only():
    device = Scripted(steps=0, micro_batches=2)
    device.after_work = lambda: device.arbiter.post(device.request)
    assert device.run() == ["learn", "step", "learn"]


def test_a_complete_step_has_the_device_to_itself():
    assert Scripted(steps=1, micro_batches=2, urgent=True).run() == ["learn", "learn", "step"]


def test_calls_from_other_threads_run_on_the_device_thread_before_the_next_step():
    device = Scripted(steps=1, micro_batches=0)
    poster = threading.Thread(target=device.arbiter.post, args=[lambda: device.log.append(threading.current_thread())])
    poster.start()
    poster.join()
    assert device.run() == [threading.current_thread(), "step"]
