from uniter.inference.canvas import (  # noqa: F401  SHIM
    FAINT,
    INK,
    MARGIN,
    SOFT,
    STYLE,
    WIDTH,
    Canvas,
    one_line,
    wrap,
)

Sheet = Canvas  # SHIM
