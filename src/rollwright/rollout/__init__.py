"""One episode: messages to tokens and back.

What an agent sees:
    policy, reply         `Policy.chat`, and the `Reply` that it returns
    gateway               The same through OpenAI's and Anthropic's APIs, and `rollwright serve`
    tools                 Describes functions to the model, and runs its calls

The way of a call:
    recorder              Makes a call a request, and its completion a turn
    messages              Checked copies of the messages, each stored once
    history               Finds the turn that a call continues, and builds the prompt's ids
    chat                  One model's format, made of its `template` and its `tokenizer`
    adapter               Rewrites what a template does not know or would refuse
    endpoint              A recorder that asks an OpenAI-compatible server, for evaluation

Reading a reply:
    reply_format          Finds a model's format, by reading back what its template writes
    parsing               Splits a reply into reasoning, text and tool calls, in any format
    layouts, call_syntax  The published ways to set reasoning apart, and to write a call
    arguments             Values that are not JSON: literals, and text that a schema gives its type
    response_template     The format that a tokenizer describes itself, through transformers

Constraining a reply:
    grammar, lark         `response_format` and `tool_choice` as one grammar, and the notation that it is written in
    call_grammar          The calls of each syntax. `value_grammar` has their arguments
    schemas               Checks a JSON schema, and refuses what cannot be enforced

The way of an episode:
    task_code             Loads a task's agent and rewards
    episode, scoring      Runs the agent, and then the reward functions
    episode_log           Keeps what they print and log with the episode
    attempt, loop_watch   Its clock, tasks and threads, and whose code blocks a worker's event loop
    service, pools        Agent and reward workers, and the driver's side of them
    debugging             One episode outside the workers, under a debugger
    environment_rewards   Rewards that need the live environment, and so run beside the agent

When an episode starts:
    admission             Within its task's `max_concurrent`, or else the memory
    memory_budget         How many fit in a node. `memory_gate` is the worker's side
    preparation           Calls an agent's `prepare` ahead of its episodes
"""
