"""Runs a function on each rank of a real gloo group. The ranks fork from a process that has made the slow imports."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import cloudpickle

DEADLINE = 400
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "rollwright.learner.service",
        "peft",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "transformers.tokenization_utils_tokenizers",
    ]
)


def on_ranks(size, work):
    """What `work(process_group)` returns on each rank."""
    cloudpickle.register_pickle_by_value(sys.modules[work.__module__])
    folder, pipes = tempfile.TemporaryDirectory(), [_CONTEXT.Pipe(duplex=False) for _ in range(size)]
    processes = [
        _CONTEXT.Process(target=_rank, args=(rank, size, f"{folder.name}/store", cloudpickle.dumps(work), theirs))
        for rank, (_, theirs) in enumerate(pipes)
    ]
    results = {}
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        while waiting := [ours for ours, _ in pipes if ours not in results]:
            ready = wait(waiting, DEADLINE)
            assert ready, "the ranks hang"
            rank = [ours for ours, _ in pipes].index(ready[0])
            failure, results[ready[0]] = _outcome(processes[rank], ready[0])
            assert not failure, failure
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()
        folder.cleanup()
    return [results[ours] for ours, _ in pipes]


def _outcome(process, pipe):
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        process.join()
        return f"a rank died with exit code {process.exitcode}", None


def _rank(rank, size, place, work, pipe):
    faulthandler.enable()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import transformers

    from rollwright.learner.distributed import join, reach_store
    from rollwright.model.parallelize import ProcessGroup

    transformers.logging.disable_progress_bar()
    try:
        process_group = ProcessGroup(rank, size)
        join(process_group, reach_store("127.0.0.1", place), "127.0.0.1", DEADLINE)
        outcome = None, cloudpickle.loads(work)(process_group)
        process_group.gather(None)
    except BaseException:
        outcome = traceback.format_exc(), None
    pipe.send_bytes(cloudpickle.dumps(outcome))
