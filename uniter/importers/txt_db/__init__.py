"""The original UNITER's txt_db: an LMDB of tokenised examples, with JSON files beside it."""

from uniter.importers.txt_db.kinds import FORMATS

__all__ = ["FORMATS"]
