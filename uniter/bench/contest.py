from uniter.bench.timing import Stepper as Contender  # noqa: F401  SHIM
from uniter.bench.timing import compare_speeds as contest  # noqa: F401  SHIM
