"""Every `sh` and `python` block of the docs, and every example, run as it is written."""

import gzip
import hashlib
import re
import shutil
import sys
from pathlib import Path

import pytest

from mnist_bp.data.catalog import FILE_SIZES
from tests.support import ENVIRONMENT, ROOT, encode_idx, posix_only, run_program, save_table

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The pages run on a copy of the package, in which "mnist" is a few of the sample's digits and epochs are short.
SMALL_MNIST = "\nFILE_SIZES |= {sizes}\nNAMED_DATASETS['mnist'] = NamedDataset((), {checksums})\n"
SHORT_EPOCHS = "\nfor values in PRESETS.values():\n    values['min_epoch_size'] = 0\n"


@pytest.fixture
def environment(sample):
    shutil.copytree(ROOT / "mnist_bp", "mnist_bp")
    train, test = sample.train[:1200], sample.test[:200]
    files = [encode_idx(part.astype("u1")) for split in (train, test) for part in (split.inputs, split.labels)]
    Path("mirror").mkdir()
    for name, content in zip(FILE_SIZES, files, strict=True):
        Path(f"mirror/{name}.gz").write_bytes(gzip.compress(content))
    sizes = dict(zip(FILE_SIZES, map(len, files), strict=True))
    checksums = tuple(hashlib.sha256(content).hexdigest() for content in files)
    for name, code in (
        ("data/catalog", SMALL_MNIST.format(sizes=sizes, checksums=checksums)),
        ("presets", SHORT_EPOCHS),
    ):
        with open(f"mnist_bp/{name}.py", "a") as module:
            module.write(code)

    from PIL import Image

    Image.fromarray(255 - test.inputs[test.labels == 7][0]).resize((200, 200)).save("seven.jpg")
    save_table("test.csv", test.inputs.reshape(len(test), -1))
    return ENVIRONMENT | {"PYTHONPATH": str(Path.cwd()), "MNIST_BP_MIRROR": Path("mirror").absolute().as_uri()}


@posix_only
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(sh|python)\n", page.read_text("utf-8"))],
    ids=lambda page: page.stem,
)
def test_a_page_runs_and_prints_what_it_shows(page, environment):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    shell, python, shown = (
        [code for kind, code in blocks if kind == expected] for expected in ("sh", "python", "text")
    )
    output = run_program("bash", "-e", "-c", "\n".join(shell).replace(" --seeds 3", " --seeds 2"), env=environment)
    output += run_program(sys.executable, "-c", "\n".join(python), env=environment)
    assert output
    for text in shown:
        assert text.strip() in output


@posix_only
def test_the_snippets_that_open_a_model_agree_with_the_library(environment):
    blocks = BLOCK.findall((ROOT / "docs/formats.md").read_text("utf-8"))
    (_, commands), *snippets = blocks
    run_program("bash", "-e", "-c", commands, env=environment)
    for (_, snippet), run, z in zip(snippets, ("standard", "cnn"), "xz", strict=True):
        check = f"""
import mnist_bp
expected = np.exp({z}) / np.exp({z}).sum(axis=1, keepdims=True)
actual = mnist_bp.load("runs/mnist-{run}").predict_proba(mnist_bp.load_data("mnist")[1][0])
assert np.abs(actual[:len(expected)] - expected).max() < 1e-4
"""
        run_program(sys.executable, "-c", snippet + check, env=environment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_example(name, *arguments):
    return run_program(sys.executable, ROOT / f"examples/{name}.py", *arguments)


def test_the_layers_alone_learn_digits():
    assert float(re.findall(r"([\d.]+)%", run_example("mnist_on_layers", "sample"))[-1]) < 12


def test_xor_is_learned():
    assert [round(float(line.split()[-1])) for line in run_example("xor").splitlines()] == [0, 1, 1, 0]


def test_custom_components_train_and_reload():
    slope, error = map(float, re.findall(r"-?[\d.]+", run_example("custom_components")))
    assert abs(slope - 0.25) > 0.02 and error < 10


def test_a_students_wrong_slope_is_found():
    right, wrong = run_example("check_my_gradients").split("With the sigmoid's")
    assert "Passed" in right and "FAILED in parameters[0]" in wrong
