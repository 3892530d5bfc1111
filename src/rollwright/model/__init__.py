"""transformers' models on a token tree, for the sampler and the learner. No model is defined here.

model          `PolicyModel`: hidden states, and the one function that gives the distribution
plan           what a forward pass knows of how its tokens are related
interface      transformers' attention interface, which asks that plan
attention      attention under a mask, and the plan for a token tree
flex           that tree as a block mask for `flex_attention`, on a GPU
flash          a large tree's attention on a CPU, joined by the log-sum-exp
compiled       decoder layers, compiled once for each kind
experts        a mixture's experts in the run's precision
recurrence     recurrent layers on a tree: segments, and the states between them
mixers         finding those layers in a model, and giving them a cache
logprobs       log-probabilities and entropies, a few rows of logits at a time
constraints    the tokens that a grammar allows next
token_bytes    the vocabulary as llguidance needs it
compatibility  the trial at start that decides how a model can run on a tree
comparisons    how that trial tells a fault from rounding
loading        a model from its files, and the sampler's copy
lora           the run's own LoRA, and the layers that it goes on
files          the config and the tokenizer, downloads, and whether a model's own code may run
architectures  the class that holds a checkpoint, and the towers of a multimodal one
quantization   FP8 and MXFP4 weights, dequantised as they load
adapters       an adapter that is given as `model`, merged into its base
joined_adapter that adapter and the run's own LoRA, saved as one
distributed_checkpoint  weights in torch's distributed format
parallelize    the mesh of one or more ranks: sharding and activation checkpointing
saving         a model or an adapter as a folder that transformers loads
unused_weights those of the source that transformers does not load, kept for inference servers
weight_files   the safetensors files of such a folder, and rounding to 16 bits
chat_spec      the tokenizer, the template and the limits, without the weights
vision         the vision tower and the cache of its features
classifier     a reward model: a sequence classifier and its tokenizer
images         the images of a sequence or a pass, and their positions
arbiter        which of a sampler and a learner has the device that they share
startup        the first steps of a worker that holds the model
"""
