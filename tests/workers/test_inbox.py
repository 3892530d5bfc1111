import threading

from rollwright.workers.worker import Workers


def test_a_wait_whose_time_runs_out_as_it_begins_still_ends():
    def wait_briefly():
        for _ in range(20_000):
            Workers().handle_next(1e-9)

    waiter = threading.Thread(target=wait_briefly, daemon=True)
    waiter.start()
    waiter.join(30)
    assert not waiter.is_alive()
