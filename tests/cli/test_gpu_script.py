"""What `.ci/gpu` names must exist, since no other test runs it."""

import os
import subprocess
from pathlib import Path

from uniter.cli.main import build_parser
from uniter.train.config import PretrainConfig

ROOT = Path(__file__).parents[2]


def test_its_test_paths_benchmarks_and_settings_exist(tmp_path):
    (tmp_path / "python").symlink_to("/bin/echo")
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OUT": tmp_path, "REHEARSE": "1"}
    subprocess.run([ROOT / ".ci" / "gpu"], env=environment, check=True)
    steps = [line.split() for line in (tmp_path / "results.txt").read_text().splitlines()]

    paths = [word for words in steps for word in words if word.startswith("tests/")]
    assert paths and not [path for path in paths if not (ROOT / path).exists()]
    lines = [words[words.index("uniter") + 1 :] for words in steps if "uniter" in words]
    benchmarks = [vars(build_parser().parse_args(line)) for line in lines]
    keys = {pair.partition("=")[0] for bench in benchmarks for pair in bench.get("overrides", [])}
    assert keys and keys <= PretrainConfig.model_fields.keys()
