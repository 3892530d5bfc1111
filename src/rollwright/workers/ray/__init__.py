"""Runs the workers on a Ray cluster. Ray itself is imported only when it is used.

- `launcher`: starts each worker under an actor, and relays its messages.
- `placement`: reserves room for the pools in placement groups, and says why one does not fit.
- `sources`: ships the run's code in a `runtime_env`.
- `connection`: finds a cluster, or starts a private one on loopback.
"""
