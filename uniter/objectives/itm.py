"""Image-text matching: does the caption belong to the image? Class 1 is a match.

The head is one linear layer on the pooled state. Like MLM, this is plain classification.
"""

from uniter.objectives.mlm import correct, loss

__all__ = ["correct", "loss"]
