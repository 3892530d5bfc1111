"""Decides what runs when. It has no I/O, clock or torch, so it also runs on virtual time.

loop             The training loop. Start reading here.
ports            All that the loop knows of the outside: the runtime, the journal, the reporter and their events.
scheduler        Which groups may start and which step takes each, under the bound on lag.
rollouts         Sees each group through: starts, retries, cancels and journals its episodes.
groups           The order of the examples, and a group's state.
curriculum       Each group's example, and the tasks' memories.
components       Calls the algorithm's selections, filters and other components, and checks their answers.
failures         What a failed episode counts as, and when a task is hopeless.
batch_builder    Scored groups to training episodes: shaping, advantages and replay.
learner_sync     Keeps the learner in step with the journal, and asks for checkpoints.
life             The best model, patience and callbacks: what a run keeps, and when it ends early.
episode_queue    The episodes that wait for one of a task's `max_concurrent` slots.
look_ahead       The coming examples, for agents that prepare for them.
evaluation_pass  Starts the episodes of an evaluation, and gathers them.
metrics          A step's metrics.
logged           Those among them that agents, rewards and components have logged.
watch            What the open step's episodes look like so far, and where the time of its last one went.
answers          The answer that most of a task's episodes give.
"""
