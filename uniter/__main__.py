"""`python -m uniter`, which is what launchers start."""

from uniter.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
