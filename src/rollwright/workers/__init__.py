"""Worker processes, on this machine and on Ray.

- `worker`: the driver's view of any worker: its `Service`, its `Died`, and one inbox for all.
- `replica_set`: keeps the workers of one pool running, under a `RestartPolicy`.
- `rpc`: the `Channel` over which our processes talk.
- `process`: starts and supervises a worker, with `reaper` as its parent and `heartbeat` to show whether it is stuck.
- `pickling`: sends the user's code to a worker.
- `local` and `ray`: the two launchers, which decide where each pool's workers run.
- `jobs` and `isolation`: the work of agent and reward workers, and finding the job that has killed one.
- `context`: what the clients of the sampler and the learner share.
"""
