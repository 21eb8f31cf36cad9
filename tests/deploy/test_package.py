"""The .deb, and so `meson install`: the daemon, its man page and libskim."""

import re
import shutil
from pathlib import Path

import pytest

from tests.deploy.tools import output, run
from tests.e2e.server import Server
from tests.paths import BUILD, REAL_MODEL, ROOT

TOOLKIT = ROOT / "kernels/cuda/toolkit.sh"


def test_it_is_small_and_needs_no_toolkit_or_python(package):
    assert package.stat().st_size < 30e6
    needs = {
        item.split()[0].removesuffix("t64")
        for item in output("dpkg-deb", "-f", package, "Depends").split(",")
    }
    assert {re.sub(r"^libcurl.*", "libcurl", name) for name in needs} == {
        "ca-certificates",
        "libc6",
        "libcurl",
        "libgnutls30",
    }


def test_it_has_the_builds_kernels_and_the_licences_of_what_is_linked(unpacked):
    has_cuda = ".nv_fatbin" in output("readelf", "-SW", BUILD / "skimd")
    for program in [unpacked / "usr/bin/skimd", *unpacked.glob("usr/lib/*/libskim.so.1")]:
        assert (".nv_fatbin" in output("readelf", "-SW", program)) == has_cuda
    licences = {path.name for path in (unpacked / "usr/share/doc/skimd/third-party").iterdir()}
    assert licences >= {"libjansson", "libmicrohttpd", "libpcre2", "libutf8proc", "libuv1"}
    assert ("cuda-runtime" in licences) == has_cuda


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
def test_the_toolkit_is_found_when_nvcc_is_a_script_outside_it(tmp_path):
    wrapper = tmp_path / "nvcc"
    wrapper.write_text('#!/bin/sh\nexec nvcc "$@"\n')
    wrapper.chmod(0o755)
    toolkit = Path(output(TOOLKIT, wrapper).strip())
    assert output(toolkit / "bin/nvcc", "--version") == output("nvcc", "--version")
    assert (toolkit / "bin/nvcc.profile").is_file()


def test_a_program_that_is_not_nvcc_is_named():
    result = run(TOOLKIT, "true")
    assert (result.returncode, result.stdout) == (1, "")
    assert "'true --dryrun' does not say where the CUDA toolkit is" in result.stderr


def test_it_serves_the_real_model_outside_the_checkout(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)
    with Server(REAL_MODEL, program=unpacked / "usr/bin/skimd") as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert "skimd-download" not in server.log


def test_an_upgrade_keeps_the_settings_and_the_key_and_a_purge_leaves_nothing(package, tmp_path):
    database = tmp_path / "var/lib/dpkg"
    (database / "updates").mkdir(parents=True)
    (database / "status").touch()
    dpkg = [
        "dpkg",
        f"--root={tmp_path}",
        "--log=/dev/null",
        "--force-script-chrootless,depends,not-root,bad-path",
    ]
    key, settings = tmp_path / "etc/skimd/api-key", tmp_path / "etc/skimd/skimd.env"

    output(*dpkg, "--install", package)
    first_key = key.read_text()
    assert re.fullmatch(r"[0-9a-f]{48}\n", first_key)
    assert key.stat().st_mode & 0o777 == settings.stat().st_mode & 0o777 == 0o600
    settings.write_text("SKIMD_MODEL=mine\n")
    output(*dpkg, "--install", package)
    assert (key.read_text(), settings.read_text()) == (first_key, "SKIMD_MODEL=mine\n")
    output(*dpkg, "--purge", "skimd")
    assert [path.name for path in tmp_path.iterdir()] == ["var"]


def test_the_man_page_and_the_manual_have_every_flag(unpacked):
    page = unpacked / "usr/share/man/man1/skimd.1.gz"
    output("mandoc", "-Tlint", "-Wwarning", page)
    text = re.sub(".\b", "", output("mandoc", "-Tascii", page))
    serve_help, _, _ = output(unpacked / "usr/bin/skimd", "--help").partition("\nbench-linear")
    flags = re.findall(r"^  (--\S+)", serve_help, re.MULTILINE)
    manual = (unpacked / "usr/share/doc/skimd/docs/command-line.md").read_text()
    assert len(flags) > 20
    assert [flag for flag in flags if flag not in text or f"`{flag}" not in manual] == []


def test_libskim_exports_its_header_and_nothing_else(unpacked):
    (header,) = (unpacked / "usr/include").iterdir()
    (library,) = unpacked.glob("usr/lib/*/libskim.so.1")
    exported = re.findall(r" [^A] ([^@\n]+)", output("nm", "--dynamic", "--defined-only", library))
    assert set(exported) == set(re.findall(r"^\w.*?(skim_\w+)\(", header.read_text(), re.MULTILINE))
    # A later field in what is padding now could not be told from rubbish.
    for compiler in [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]]:
        output(*compiler, "-fsyntax-only", "-Wall", "-Wextra", "-Wpadded", "-pedantic", "-Werror", header)


def test_the_documented_program_links_and_runs(unpacked, tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/internals/libskim.md").read_text(), re.DOTALL)
    (folder,) = unpacked.glob("usr/lib/*/pkgconfig")
    env = {"PKG_CONFIG_LIBDIR": str(folder), "PKG_CONFIG_SYSROOT_DIR": str(unpacked)}
    flags = output("pkg-config", "--cflags", "--libs", "libskim", env=env).split()
    output("cc", "-Wall", "-Wextra", "-Werror", "-o", tmp_path / "example", "-xc", "-", *flags, input=source)
    env = {"LD_LIBRARY_PATH": str(folder.parent)}
    assert output(tmp_path / "example", "cpu", env=env) == "256\n"
    assert "there is no device 'tpu'" in run(tmp_path / "example", "tpu", env=env).stderr
