"""Low-level operations on packed batches, and the facts about a device that choose among them."""
