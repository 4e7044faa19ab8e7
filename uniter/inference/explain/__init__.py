"""Which regions a model aligns with each word, and what it answers: as numbers and as pictures."""

from uniter.inference.explain.explanation import Explanation
from uniter.inference.explain.run import explain
from uniter.inference.explain.save import save_explanation

__all__ = ["Explanation", "explain", "save_explanation"]
