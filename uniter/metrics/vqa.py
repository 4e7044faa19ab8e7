from uniter.metrics.answers import normalise_answer, vote_score, vqa_accuracy  # noqa: F401  SHIM
