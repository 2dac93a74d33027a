import importlib.util
import re
from pathlib import Path

import pytest

from support import ROOT, require

pytestmark = pytest.mark.timeout(900)  # the one job may have to download distilgpt2

EXAMPLE = ROOT / "examples" / "pytorch_finetune_gpt2.py"
TINY_GPT2 = Path(__file__).with_name("tiny_gpt2.py")
TEXT = "The café opens at nine, and the cluster “never” sleeps.\n" * 8
SAVED_AS = {
    "notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "windows-1252": TEXT.encode("cp1252"),
}
REFUSED = {
    "empty": (b" \n", "is empty"),
    "short": (b"Hello", "too short"),
    "binary": (b"PK\3\4\0\0\x81", "not plain text"),
    "missing": (None, "cannot read"),
}


@pytest.fixture(scope="module", autouse=True)
def needs_transformers():
    require(importlib.util.find_spec("transformers"), "needs transformers")


def losses(output):
    return [float(loss) for loss in re.findall(r"epoch .*: loss (\S+)", output)]


@pytest.fixture(scope="module")
def outputs(request, run_examples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    files = {"utf-8": TEXT.encode(), **SAVED_AS, **{k: data for k, (data, _) in REFUSED.items()}}
    tiny = ["--model", folder / "model", "--block-size", 16, "--lr", 0.01, "--epochs", 2]
    runs = {}
    for name, data in files.items():
        if data is not None:
            (folder / name).write_bytes(data)
        runs[name] = [folder / name, *tiny, "--workers", int(name == "utf-8")]
    for name, options in {"ddp": [], "fsdp": ["--fsdp"], "shard": ["--shard"]}.items():
        runs[name] = [*runs["notepad"], *options, "--output", folder / name]
        resuming = [*runs["notepad"], *options, "--checkpoint", folder / f"{name}.saved"]
        runs[f"half {name}"], runs[f"resumed {name}"] = [*resuming, "--epochs", 1], resuming
        runs[f"after {name}"] = [*runs["notepad"], "--model", folder / name]
    runs["no model"] = [*runs["notepad"], "--model", folder]
    if any(item.name == "test_the_loss_of_distilgpt2_falls" for item in request.session.items):
        runs["distilgpt2"] = [folder / "utf-8", "--block-size", 16, "--epochs", 2, "--workers", 0]
    commands = [[EXAMPLE, *arguments] for arguments in runs.values()]
    _, *printed = run_examples([TINY_GPT2, folder / "model"], *commands, timeout=800)
    return dict(zip(runs, printed))


def test_the_loss_falls(outputs):
    first, last = losses(outputs["utf-8"])
    assert last < first


@pytest.mark.parametrize("name", SAVED_AS)
def test_how_the_text_was_saved_does_not_matter(outputs, name):
    assert losses(outputs[name]) == losses(outputs["utf-8"])


@pytest.mark.parametrize("name", ["fsdp", "shard"])
def test_sharding_trains_and_saves_what_ddp_does(outputs, name):
    for run in ("{}", "after {}", "half {}", "resumed {}"):
        own, expected = (losses(outputs[run.format(each)]) for each in (name, "ddp"))
        assert own and own == pytest.approx(expected, abs=2e-3)
    assert losses(outputs["after ddp"])[0] < losses(outputs["ddp"])[-1]
    assert "resuming in epoch 2" in outputs[f"resumed {name}"]


@pytest.mark.parametrize("name", REFUSED)
def test_an_unusable_text_is_explained(outputs, name):
    assert REFUSED[name][1] in outputs[name]


def test_a_folder_without_a_model_is_explained(outputs):
    assert "cannot load the model" in outputs["no model"]


@pytest.mark.slow
def test_the_loss_of_distilgpt2_falls(outputs):
    first, last = losses(outputs["distilgpt2"])
    assert last < first
