"""What can be checked of every page without running it."""

import ast
import pkgutil
import re
import subprocess
import tomllib
from typing import get_args
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, blocks, commands, links
from uniter.cli.main import COMMANDS, FIRST_STEPS, build_parser, main
from uniter.config import Section
from uniter.importers import FORMATS
from uniter.importers.feature_formats import FEATURE_FORMATS
from uniter.tasks.registry import TASKS
from uniter.train.config import FinetuneConfig, PretrainConfig
from uniter.train.config_file import load_config

SCHEMAS = {"uniter.cli.pretrain": PretrainConfig, "uniter.cli.finetune": FinetuneConfig}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = []
    for link in map(urlsplit, links(page)):
        target = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
        if link.scheme:
            continue
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def test_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("uniter/**/*.py"), *ROOT.glob("*/*.sh")]
    named = {page for path in sources for page in re.findall(r"docs/\S+?\.md", path.read_text())}
    assert named and named <= set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_code_parses_and_names_real_formats_presets_and_keys(page):
    for block in blocks(page):
        if block.language == "python":
            ast.parse(block.text)
        for words in commands(block.text) if block.language == "sh" else ():
            parse_if_ours(words)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_commands_that_are_not_run_name_real_targets(page):
    skipped = shell_commands(page, runs=False)
    assert skipped
    for words in skipped:
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True)
        elif words[0] == "pip":
            assert words[1] == "install"
            [folder] = words[2:]
            project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
            assert pkgutil.resolve_name(project["scripts"]["uniter"]) is main
        else:
            assert parse_if_ours(words), words


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_commands_that_are_run_need_no_siglip(page):
    """It is too large for the tests to download, and is the default of these three."""
    for words in shell_commands(page, runs=True):
        arguments = build_parser().parse_args(words[1:])
        if words[1] in ("fit", "extract"):
            assert arguments.detector not in (None, "siglip"), words
        assert words[1] != "search" or arguments.model, words


def test_the_help_starts_as_the_readme_does():
    _, *steps = commands(FIRST_STEPS)
    _, *first_example = commands(blocks("README.md")[0].text)
    assert steps == first_example


def shell_commands(page, runs):
    scripts = [block for block in blocks(page) if (block.language, block.runs) == ("sh", runs)]
    return [words for script in scripts for words in commands(script.text)]


def parse_if_ours(words):
    """Return whether the words start uniter, by itself or through a launcher."""
    starts = (i for i, word in enumerate(words) if word in COMMANDS)
    if (start := next(starts, None)) is None:
        assert words[0] != "uniter", words
        return False
    arguments = build_parser().parse_args(words[start:])
    if words[start] == "import":
        assert arguments.format in {*FORMATS, *FEATURE_FORMATS}
    schema = SCHEMAS.get(arguments.run.__module__)
    if schema and not arguments.config.endswith(".yaml"):
        load_config(schema, arguments.config, arguments.overrides)
    return True


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        yield prefix + name
        for kind in inner:
            yield from keys_of(kind, f"{prefix}{name}.")


def undocumented(keys, page):
    """A key may be written whole, or as its last part, as in the table of its section."""
    spans = re.findall(r"`([\w.]+)`", (ROOT / page).read_text())
    named = {part for span in spans for part in span.split(".")}
    return sorted(key for key in keys if key.rpartition(".")[2] not in named)


def test_the_reference_names_every_key():
    """It leaves the fusions' keys to their page."""
    keys = {*keys_of(PretrainConfig), *keys_of(FinetuneConfig)}
    fusion = {key for key in keys if key.startswith("fusion.")}
    keys |= {key for task in TASKS.values() for key in keys_of(task.Settings, "task.")}
    assert {"model.preset", "data.mix", "fusion.width", "task.shortlist"} <= keys
    assert not undocumented(keys - fusion, "docs/config.md")
    assert not undocumented(fusion, "docs/fusion.md")
