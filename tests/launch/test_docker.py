"""What can be checked without a Docker engine. `make detectron2` runs detectron2.sh in full."""

import tomllib

import pytest
import yaml

from tests.launch.scripts import LAUNCH, finish

ROOT = LAUNCH.parent
INSTALL = ROOT / "docker" / "install.sh"


def test_the_builder_is_sent_all_that_the_package_needs():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    sent = {line[1:] for line in lines if line.startswith("!")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    package = {project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    assert package | {"pyproject.toml", "docker", "launch"} <= sent
    assert all((ROOT / name).exists() for name in sent)


def test_install_leaves_an_existing_folder_alone(start, tmp_path):
    (tmp_path / "mine").touch()
    assert "exists already" in finish(start(INSTALL, "cpu", tmp_path), 1)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_install_lists_its_variants(start, tmp_path):
    assert "cpu|cuda" in finish(start(INSTALL, "gpu", tmp_path / "new"), 1)


def test_install_names_the_program_that_it_lacks(start, tmp_path):
    output = finish(start("env", "MAMBA=absent", INSTALL, "cpu", tmp_path / "new"), 1)
    assert "Install micromamba" in output


@pytest.mark.parametrize("variant", ["cpu", "cuda"])
def test_the_prefix_has_the_python_that_the_project_names(variant):
    environment = yaml.safe_load((ROOT / f"docker/environment-{variant}.yml").read_text())
    assert f"python={(ROOT / '.python-version').read_text().strip()}" in environment["dependencies"]
