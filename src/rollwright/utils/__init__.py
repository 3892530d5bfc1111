"""What several packages need, and none owns.

- `checks`: checks on arguments and optional libraries, and phrases for error messages.
- `user_code`: the values that users' code hands over, and its tracebacks.
- `redaction`: keeps secrets out of logs and files.
- `tally`: the numbers that users' code logs, and their means.
- `kept_output`: the start and the end of a long output.
- `files`: durable writes, and text files in the encodings that people save.
- `http`: the HTTP client.
- `hub`: finds the commit of a Hugging Face model.
- `model_source`: what `model` names, with its base and their commits.
- `machine`: the CPUs, memory and open files that this process may use.
- `threads`: a blocking call on a thread that does not keep the process alive.
- `stopwatch`: the intervals in which a worker was busy.
"""
