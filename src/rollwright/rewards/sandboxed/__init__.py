"""The code that `unit_tests` runs inside the sandbox. The rest of Rollwright never imports it.

These modules travel into the sandbox as compiled code, so they import only the standard library and one another.
The tests and the solution run in two processes, so that the solution can neither read the tests nor forge a verdict.

- `harness`: the main programs of the two processes.
- `proxies`: calls between them. `plain_values` lists the types that are copied, and not proxied.
- `solution`: the rules that the tests' process keeps, whatever the solution's process sends.
"""
