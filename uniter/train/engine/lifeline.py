from uniter.train.engine.world import COLLECTIVE_TIMEOUT  # noqa: F401  SHIM
