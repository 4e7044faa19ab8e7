from functools import cache

import pytest
import torch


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
