"""The nouns that all other packages share.

episode      `Episode`, its id and its group's, the job that starts one, and `TrainEpisode`.
turn         `Turn`, and its form as a difference from an earlier turn.
tokens       Per-token columns, and paths in a tree of segments.
token_tree   A batch's sequences, merged into one tree for a pass of the model.
request      What an agent's policy asks of a sampler.
step         A step's batch and result, and the state that a run resumes from.
life         Held-out scores, an early end, and where a fork took over.
observation  What the diagnosis reads besides metrics.
images       Where images lie in a prompt, and how many tokens they take.
image_files  Opens and checks images.
memory       A task's memory.
values       Msgpack for any value, and seeds.
errors       The errors that users see.
"""
