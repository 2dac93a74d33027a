"""`hpcdl modules install`, checked with real Lmod."""

import os
import site
import stat
import sys

import pytest

import hpcdl

FULL_NAME = f"hpcdl-pytorch-py{sys.version_info.major}{sys.version_info.minor}"


def the_modulefile(tree):
    return (tree / "hpcdl-pytorch" / f"{hpcdl.__version__}.lua").resolve(strict=True)


@pytest.fixture
def make_install(make_venv):
    """Makes another environment, which sees this one's packages."""

    def make(name, torch_version_file=None):
        programs = make_venv(name)
        packages = next(programs.parent.glob("lib/python*/site-packages"))
        lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (packages / "shared.pth").write_text("".join(lines))
        (programs / "hpcdl").write_text('#!/bin/sh\nexec "${0%/*}/python" -m hpcdl "$@"\n')
        (programs / "hpcdl").chmod(0o755)
        if torch_version_file:
            (packages / "torch").mkdir()
            (packages / "torch" / "__init__.py").touch()
            (packages / "torch" / "version.py").write_text(torch_version_file)
        return programs

    return make


def test_load_gives_everything_and_unload_takes_it_back(login_shell, make_install, tmp_path):
    programs = make_install('it\'s a "prefix" ]] é')
    tree = tmp_path / "the site's modules"
    login_shell.run(programs / "hpcdl", "modules", "install", tree)
    output = login_shell.with_lmod(
        """
        state() { env | grep -vE '^(_ModuleTable|_*LMOD_|LOADEDMODULES=$|_LMFILES_=$)' | sort; }
        module use "$1"
        state >before
        module load hpcdl-pytorch
        python -c 'import sys, torch, hpcdl; print(sys.prefix)'
        hpcdl --version
        module help hpcdl-pytorch 2>&1
        module unload hpcdl-pytorch
        state | diff before -
        """,
        tree,
    ).stdout
    assert output.splitlines()[0] == str(programs.parent)
    assert f"version {hpcdl.__version__}" in output and "hpcdl submit" in output


def test_variants_swap_and_the_first_keeps_the_short_name(login_shell, make_install, tmp_path):
    tree = tmp_path / "modules"
    cpu = make_install("cpu", "__version__ = '2.1.0'; cuda = hip = None")
    cuda = make_install("cuda", "__version__ = '2.1.0'; cuda = '12.1'; hip = None")
    for programs in (cpu, cuda):
        login_shell.run(programs / "hpcdl", "modules", "install", tree)
    output = login_shell.with_lmod(
        'module use "$1"; for m in "${@:2}"; do module load "$m"; echo "$PATH"; done',
        *(tree, "hpcdl-pytorch", f"{FULL_NAME}-cuda12.1"),
    ).stdout
    assert output.splitlines() == [f"{cpu}:/usr/bin:/bin", f"{cuda}:/usr/bin:/bin"]


def test_files_are_readable_by_all_whatever_the_umask(shell, tmp_path):
    previous = os.umask(0o077)
    try:
        result = shell.hpcdl("modules", "install", tmp_path / "site" / "modules")
    finally:
        os.umask(previous)
    for path in (tmp_path / "site", *(tmp_path / "site").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o755 if path.is_dir() else 0o644)
    assert "closed to other users" in result.stderr  # pytest's folder is private


def test_an_edited_file_is_never_overwritten(shell, tmp_path):
    tree = tmp_path / "modules"
    for _ in range(2):
        shell.hpcdl("modules", "install", tree)
    path = the_modulefile(tree)
    edited = path.read_text() + 'depends_on("cuda")\n'
    path.write_text(edited)
    assert "was edited" in shell.hpcdl("modules", "install", tree, status=1).stderr
    assert path.read_text() == edited


def test_packages_that_only_this_shell_sees_are_refused(shell, make_venv, tmp_path):
    programs = make_venv("bare")
    (programs / "hpcdl").touch(0o755)
    result = shell.run(
        *(programs / "python", "-m", "hpcdl", "modules", "install", tmp_path / "modules"),
        PYTHONPATH=os.pathsep.join(
            [os.path.dirname(os.path.dirname(hpcdl.__file__)), *site.getsitepackages()]
        ),
        status=1,
    )
    assert "would lack hpcdl torch" in result.stderr
    assert not (tmp_path / "modules").exists()
