"""The run folder.

folder       Claims a folder, and decides whether the run in it can be resumed.
lock         Keeps a second run out.
manifest     run.json.
command      The config file and the overrides that a run came from.
identity     What must not change over a resume, and which code has been edited.
digests      Digests of the user's code and data.
journal      Writes the journal.
entries      The kinds of entry, and episodes and images as entries.
segments     The journal's files: checksummed frames.
detail       `keep_detail`: strips old episodes of their turns.
resume       Works out from the journal where a run stands, and recovers from damage.
checkpoints  Writes, finds and prunes checkpoints.
best         The record of which model is in best/.
storage      Where the learner starts from, and where its checkpoints and its model go.
fork         Copies a run up to a step.
origin       What a fork's first settings mean for its place in the data.
run          `Run` and `open_run`, which read a run back.
export       Copies a model or episodes out of a run.
"""
