"""What the server of `tests.forks` does once, so that no forked rank has to."""

import gc

import deepspeed

# The first look at these runs a compiler and probes the CPU, which takes two seconds.
assert deepspeed.ops.__compatible_ops__
# DeepSpeed collects garbage many times as it starts, and each time would search all the imports.
gc.freeze()
