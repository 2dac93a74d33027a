"""Logs in every shape and size, and the command that reads them."""

import bz2
import gzip
import json
import lzma
import os
import random
import string
import subprocess
import sys
import tarfile
import tracemalloc

import pytest
from click.testing import CliRunner

from hpcdl.cli.doctor import command
from hpcdl.doctor.logs import reading
from hpcdl.doctor.redaction import Redactor

from support import HPCDL
from support.logs import TIME_LIMIT, diagnose, shipped_rules, steps, traceback

FAILURE = traceback("ValueError: empty batch", "[2] ") + "srun: error: n2: task 0: Terminated\n"
LOG = (steps(3000) + FAILURE).encode()
BAR = " 50%|█████     | 5/10 [00:01<00:01,  4.20it/s, loss=0.3]".encode()
FORMS = {
    "cr": LOG.replace(b"\n", b"\r"),
    "crlf": LOG.replace(b"\n", b"\r\n"),
    "crlf through two terminals": LOG.replace(b"\n", b"\r\r\n"),
    "colour": LOG.replace(b"ValueError", b"\x1b[1;35mValueError\x1b[0m").replace(
        b"[2]", b"\x1b[K[2]"
    ),
    "bars between": LOG.replace(b"\n[2]", b"\n" + (b"\r" + BAR) * 9 + b"\r[2]"),
    "bars in front": LOG.replace(b"\n[2]", b"\n\r" + BAR + b"[2]"),
    "stray bytes": LOG.replace(b"Trace", b"\xff\x00\x00Tr\xc3ace").replace(b"Value", b"\x9bValue"),
    "no-break spaces": LOG.replace(b" ", "\xa0".encode()),
    "no last newline": LOG[:-1],
    "utf-16": LOG.decode().encode("utf-16"),
    "gzip": gzip.compress(LOG[:999]) + gzip.compress(LOG[999:]),
    "bzip2": bz2.compress(LOG),
    "xz": lzma.compress(LOG, preset=0),
}


def said(findings):
    """Without the temporary folder's name."""
    return [
        (each.title, [line.split("0.log")[-1] for line in (*each.evidence, *each.after_effects)])
        for each in findings
    ]


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_changes_nothing(form):
    assert said(diagnose(LOG))[0][1][0] == ":3006: ValueError: empty batch"
    assert said(diagnose(FORMS[form])) == said(diagnose(LOG))


def test_where_a_block_ends_changes_nothing(monkeypatch):
    module = shipped_rules()["module-hidden"].rule.example.splitlines(True)[:2]
    monkeypatch.setattr(reading, "BLOCK_BYTES", 8192)
    for message in (FAILURE, "".join(module)):
        message = message.replace("\n", "\r\n")
        expected = said(diagnose("\n" + message))
        for padding in range(8192 - len(message), 8192, 3):
            assert said(diagnose("x" * padding + "\n" + message)) == expected, padding


@pytest.mark.parametrize("offset", [0, reading.BLOCK_BYTES - 70, 2 * reading.BLOCK_BYTES - 70])
def test_a_message_inside_an_endless_line_is_found(offset):
    [finding] = diagnose("x" * offset + TIME_LIMIT.strip() + "y" * (3 << 20))
    assert finding.id == "time-limit" and ":1: " in finding.evidence[0]
    assert "DUE TO TIME LIMIT" in finding.evidence[0] and len(finding.evidence[0]) < 1000


@pytest.mark.parametrize(
    "filler", ["step 1 loss 0.25 " * 60 + "\n", "x"], ids=["lines", "one line"]
)
def test_memory_does_not_grow_with_the_log(filler, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", reading.BLOCK_BYTES // 8)
    megabyte = gzip.compress(filler.encode() * ((1 << 20) // len(filler)))
    log = megabyte * 8 + gzip.compress(b"\n" + FAILURE.encode())
    shipped_rules()
    tracemalloc.start()
    [finding] = diagnose(log)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert finding.ranks == [2] and peak < 4 << 20


def test_endless_different_errors_are_not_all_kept():
    names = ["".join(random.Random(seed).choices("ghijklmnop", k=12)) for seed in range(3000)]
    found = diagnose("".join(traceback(f"KeyError: {name}") for name in names))
    assert names[0] in found[0].title and len(found[0].after_effects) < 10


def test_a_cut_off_archive_gives_what_it_has():
    whole = gzip.compress(FAILURE.encode() + steps(9000).encode())
    assert [each.id for each in diagnose(whole[:-900])] == ["exception", "log-damaged"]


def doctor(*arguments, folder, stdin=b"", program=HPCDL, **variables):
    result = subprocess.run(
        [*program, "doctor", *arguments],
        cwd=folder,
        env={**os.environ, "XDG_CONFIG_HOME": str(folder), **variables},
        input=stdin,
        capture_output=True,
        timeout=120,
    )
    return result.returncode, (result.stdout + result.stderr).decode()


def test_the_command_s_output_and_exit_codes(tmp_path):
    code, text = doctor("-", folder=tmp_path)
    assert code == 2 and "nothing to read" in text
    (tmp_path / "good.log").write_text(steps(3))
    assert doctor("good.log", folder=tmp_path) == (0, "No problem found in 3 lines.\n")

    code, text = doctor("--json", "good.log", "-", folder=tmp_path, stdin=FORMS["gzip"])
    [finding] = json.loads(text)["findings"]
    assert (code, finding["severity"], finding["ranks"]) == (1, "error", [2])

    odd = traceback("KeyError: '猫\x9b2J'").encode()
    code, text = doctor("-", folder=tmp_path, stdin=odd, PYTHONIOENCODING="latin-1")
    assert text.startswith("error: a process raised KeyError: '??2J'")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.log"], "does not exist"),
        (["empty.log"], "nothing to read"),
        (["a.zst"], "a.zst is a zstd file"),
        (["--bundle", "a.zst"], "a.zst exists"),
        (["--job", "last"], "is not a job id"),
        (["--no-collective", "a.zst"], "--no-collective is for checking the environment"),
    ],
)
def test_a_request_that_cannot_be_met(tmp_path, arguments, complaint, monkeypatch):
    (tmp_path / "empty.log").touch()
    (tmp_path / "a.zst").write_bytes(b"\x28\xb5\x2f\xfd...")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(command, arguments, env={"XDG_CONFIG_HOME": str(tmp_path)})
    assert result.exit_code == 2 and complaint in result.output
    assert (tmp_path / "a.zst").stat().st_size == 7


SECRET = "s3cr3tV4lue" * 2


@pytest.mark.parametrize(
    "text",
    [
        "export WANDB_API_KEY={}",
        "+ HF_TOKEN='a {}'",
        'Namespace(lr=0.1, db_password="{}")',
        '{{"aws_secret_access_key": "{}"}}',
        "  hub_token: {}",
        "python train.py --hub-token {} --lr 1",
        '["train.py",\n  "--password",\n  "{}"]',
        "Authorization: Bearer {}",
        "cloning https://me:{}@example.org/x.git",
        "GET /blob?sv=1&sig={}",
        "using hf_{}",
        "wandb login {}",
        'wandb.login(key="{}")',
        "api_key    = {}",
        "  comet_api_key ........ {}",
        "db_pass={}",
        "machine example.org login me password {}",
        "Cookie: a=b; session={}",
        "postgresql://me:p@ss/{}@db/x",
        "+ curl -s -u me:{} https://example.org",
        "+ docker login -u me -p {}",
        'os.environ["X_API_KEY"] = "{}"',
        'os.environ.setdefault("X_KEY", "{}")',
        'api_key: str = "{}"',
        "[('lr', 0.1), ('api_key', '{}')]",
        "| api_key | {} |",
        "\u2502 wandbKey \u2502 {} \u2502",
        "| password | user |\n|---|---|\n| a | me |\n| {} | you |",
        "user,password\nme,{}",
        "API key\t{}",
        'KEY = "{}"',
        "[1] Your token is\n[1] \n[1] {}",
        '0: api_key: str = (\n0:     "abc"\n0:     "{}"\n0: )',
        "password: |\n  first\n  {}",
        "--hub-token \\\n  {}",
        'requests.get(url, auth=("me", "{}"))',
        "-----BEGIN OPENSSH PRIVATE KEY-----\n{}\n-----END OPENSSH PRIVATE KEY-----",
        "('key', '{}')",
        "| key | {} |",
        "ENCRYPTIONKEY={}",
        "Paste your API key\n{}",
    ],
)
def test_secrets_are_removed(text):
    assert SECRET[:8] not in Redactor({}, [])(text.format(SECRET))


@pytest.mark.parametrize(
    "key",
    [
        "AKIA" + "B" * 16,
        "ghp_" + "a" * 36,
        "sk_live_" + "a" * 24,
        "0123456789abcdef" * 2 + "01234567",
        "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=40)),
    ],
    ids=["aws", "github", "stripe", "wandb", "random"],
)
def test_a_key_is_removed_without_its_name(key):
    assert Redactor({}, [])(f"tried {key} twice") == "tried [removed] twice"


def test_only_the_value_goes():
    text = "[0] api_key:\n[0]   abc\n[0] lr: 0.1\n[0] token=abc lr=1\n[0] step 1"
    kept = "[0] api_key [removed]\n[0]  [removed]\n[0] lr: 0.1\n[0] token [removed]\n[0] step 1"
    assert Redactor({}, [])(text) == kept


def test_a_known_secret_is_removed_even_if_cut_short():
    assert Redactor({"DB_PASS": SECRET}, [])(f"tried {SECRET[:15]}...") == "tried [removed]"


def test_ordinary_output_is_not_taken_for_a_secret():
    text = "tokens=512 tokenizer: gpt2 pad_token_id=0 --max-tokens 9 forward_pass: 3 ms\n"
    text += 'File "/opt/py-torch-2.1-h4k7mzq2xw3bnc5vtj6ydfge7lrsua2p/credentials.py", line 3\n'
    text += "undefined symbol: _ZN3c104impl8GPUTrace13gpuTraceStateEv in Qwen2ForCausalLM\n"
    text += "past_key_values is deprecated\nsrun: error: Invalid job credential\n"
    text += TIME_LIMIT + FAILURE
    assert Redactor({"PWD": "train.py", "TOKENIZERS_PARALLELISM": "empty batch"}, [])(text) == text


def test_a_bundle_has_what_a_maintainer_needs_and_no_secret(tmp_path):
    log = (
        "first line\n+ export JOB_TOKEN=only1nTheJob99\n+ echo only1nTheJob99\n"
        + ("." * 99 + "\n") * 800
        + traceback(f"OSError: {SECRET} was refused", "[2] ")
    )
    variables = {"MY_TOKEN": SECRET, "INNOCENT": "hidden too", "NCCL_DEBUG": "INFO"}
    scaled_down = """if True:
        from hpcdl.cli import main
        from hpcdl.doctor import bundle, logs
        logs.reading.BLOCK_BYTES, bundle._HEAD_BYTES, bundle._TAIL_BYTES = 8192, 8192, 16384
        main()
    """
    options = {"program": [sys.executable, "-c", scaled_down], "stdin": log.encode()}
    code, text = doctor("-", "--bundle", folder=tmp_path, **options, **variables)
    [path] = tmp_path.glob("hpcdl-bundle-*.tar.gz")
    assert code == 1 and path.name in text and path.stat().st_mode & 0o077 == 0
    with tarfile.open(path) as archive:
        files = {entry.name[13:]: archive.extractfile(entry).read().decode() for entry in archive}
    for secret in (SECRET, "hidden too", "only1nTheJob99"):
        assert not any(secret in text for text in files.values())
    assert "NCCL_DEBUG=INFO\n" in files["environment.txt"] and "numpy " in files["packages.txt"]
    assert json.loads(files["info.json"])["hpcdl"]["version"]
    assert "[removed] was refused" in json.loads(files["findings.json"])["findings"][0]["title"]
    kept = files["logs/1-stdin.txt"]
    assert kept.startswith("first line") and "left out" in kept and kept.endswith("refused\n")
