from functools import cache

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion


@pytest.fixture(scope="module")
def runnable():
    """Without a GPU, sends launches to Triton's interpreter.

    `TRITON_INTERPRET` is read when Triton is first imported, which torch may have done already, and
    could not be turned off again for the tests that compile.
    """
    if torch.cuda.is_available():
        yield
        return
    import triton
    from triton.runtime import interpreter

    if TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4":
        pytest.skip("Triton 3.6's interpreter cannot loop under NumPy 2.4 or later")
    interpreted = cache(interpreter.InterpretedFunction)

    def launch(kernel, *arguments, **options):
        return interpreted(kernel.fn).run(*arguments, **options)

    def call(function, *arguments, **options):
        return interpreted(function.fn).rewrite()(*arguments, **options)

    # Triton would patch its own library, where `sum` is, again at each call and never undo it.
    library = interpreter._patch_lang(triton.language.sum.fn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", launch)
        patch.setattr(triton.JITFunction, "__call__", call)
        yield
    library.restore()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
