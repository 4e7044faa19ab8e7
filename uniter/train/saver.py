from uniter.train.checkpoints import Saver  # noqa: F401  SHIM
