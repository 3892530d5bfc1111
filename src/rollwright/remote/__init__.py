"""Reward functions that run elsewhere: one scoring service, hosted behind a URL, on AWS Lambda or in Ray Serve.

wire      The public format of requests and responses, and of the values in an example.
service   `ScoringService`, which answers them with ordinary reward workers, and its ASGI and Lambda hosts.
pool      The driver's side: deadlines and retries over a `Transport`, and the transport to a URL.
serve     The Ray Serve host, and the transport to it.
"""
