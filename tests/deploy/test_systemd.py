"""The units, and the protocols that skimd speaks with systemd. No service manager runs."""

import contextlib
import http.client
import re
import socket
import subprocess
import time

import pytest

from tests.deploy.tools import fetch, output, run, running
from tests.e2e.server import TIMEOUT_S, Call, Server, environment, free_port, wait_for
from tests.paths import BUILD

COMPLETIONS = "/v1/completions"
SERVICES = ["skimd.service", "skimd@.service"]


def settings(unit, name):
    return re.findall(rf"^{name}=(.*)", unit.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def units(unpacked, tmp_path_factory):
    """Copies that name the unpacked program, since verify looks for it."""
    folder = tmp_path_factory.mktemp("units")
    for unit in (unpacked / "usr/lib/systemd/system").iterdir():
        (folder / unit.name).write_text(
            unit.read_text().replace("=/usr/bin/skimd", f"={unpacked}/usr/bin/skimd")
        )
    return folder


@pytest.mark.parametrize("name", [*SERVICES, "skimd.socket"])
def test_systemd_finds_no_fault(units, name):
    result = run("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", units / name)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize("name", SERVICES)
def test_the_sandbox_is_tight(units, name):
    output("systemd-analyze", "security", "--offline=true", "--threshold=20", units / name)


def system_calls(group):
    members = re.findall(r"^ +([@\w-]+)$", output("systemd-analyze", "syscall-filter", group), re.MULTILINE)
    return set().union(*(system_calls(name) if name[0] == "@" else {name} for name in members))


def test_the_service_runs_as_written_within_its_system_calls(units, unpacked, model, tmp_path):
    unit, trace, port = units / "skimd.service", tmp_path / "trace", free_port()
    (tmp_path / "api-key").write_text("sesame\n")
    variables = (
        " ".join(settings(unit, "Environment"))
        .replace("%d", str(tmp_path))
        .replace("%C", str(tmp_path))
        .split()
    )
    variables += re.findall(r"^\w.*", (unpacked / "etc/skimd/skimd.env").read_text(), re.MULTILINE)
    env = dict(item.split("=") for item in variables) | {
        "SKIMD_MODEL": str(model),
        "SKIMD_PORT": str(port),
        "SKIMD_DEVICE": "cpu",
    }
    (command,) = settings(unit, "ExecStart")
    with running(
        "strace", "-Df", "-o", trace, *command.split(), env=env, ready_url=f"http://127.0.0.1:{port}/health"
    ) as process:
        assert complete(port).reply().status == 401
        assert complete(port, Authorization="Bearer sesame").reply().status == 200
        process.terminate()
        assert process.wait(TIMEOUT_S) == 0
    wait_for(lambda: "exit_group" in trace.read_text(), "the trace")
    allowed, denied = settings(unit, "SystemCallFilter")
    used = set(re.findall(r"^\d+ +(\w+)\(", trace.read_text(), re.MULTILINE))
    assert used - (system_calls(allowed) - system_calls(denied.lstrip("~"))) == set()


class Manager:
    """The other end of $NOTIFY_SOCKET."""

    def __init__(self, name):
        self.env = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "200000"}
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(re.sub("^@", "\0", name))
        self.socket.settimeout(TIMEOUT_S)

    def until(self, start):
        """The lines up to the end of the first message that has one with this start."""
        lines = []
        while not any(line.startswith(start) for line in lines):
            lines += self.socket.recv(4096).decode().splitlines()
        return lines


@pytest.fixture(params=["path", "abstract"])
def manager(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "notify"
    manager = Manager(str(path) if request.param == "path" else f"@{path}")
    with manager.socket:
        yield manager


def test_loading_and_draining_extend_their_timeouts(manager, model, fault):
    fault.begin("hold")
    server = Server(
        model,
        "--shutdown-timeout",
        600,
        program=fault.options["program"],
        env=fault.options["env"] | manager.env,
    )
    try:
        loading = [line for _ in range(3) for line in manager.until("EXTEND_TIMEOUT_USEC=")]
        assert not {"READY=1", "WATCHDOG=1"} & set(loading)
        fault.end("hold")
        assert f"STATUS=Serving on {server.url}" in manager.until("READY=1")
        assert server.get("/health").status == 200
        manager.until("WATCHDOG=1")
        server.process.terminate()
        assert "EXTEND_TIMEOUT_USEC=630000000" in manager.until("STOPPING=1")
        assert server.wait_for_exit() == 0
    finally:
        server.kill()


@pytest.mark.parametrize("manager", ["path"], indirect=True)
def test_the_watchdog_starves_while_the_engine_is_stuck(manager, serve, model, fault):
    server = serve(
        model, "--stall-timeout", 2, program=fault.options["program"], env=fault.options["env"] | manager.env
    )
    manager.until("READY=1")
    fault.begin("hold")
    call = server.send("POST", COMPLETIONS, {"prompt": ":"})
    assert "WATCHDOG=1" in manager.until("STATUS=The engine is stuck")
    assert call.reply().status == 500
    time.sleep(0.3)  # Several beats.
    fault.end("hold")
    assert manager.until("STATUS=") == ["STATUS=Serving again after a stall"]
    manager.until("WATCHDOG=1")


def test_a_manager_that_is_gone_costs_one_warning(serve, model, tmp_path):
    server = serve(model, env={"NOTIFY_SOCKET": str(tmp_path / "gone")})
    assert server.ask(COMPLETIONS, prompt=":")["choices"][0]["text"] == " mat again"
    assert server.log.count("warning: cannot reach the supervisor") == 1


def complete(port, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
    connection.request("POST", COMPLETIONS, b'{"prompt": ":"}', headers)
    return Call(connection)


def test_the_request_that_starts_the_service_is_answered(model):
    port = free_port()
    command = [
        "systemd-socket-activate",
        "-l",
        f"127.0.0.1:{port}",
        BUILD / "skimd",
        "serve",
        model,
        "--device",
        "cpu",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            assert b"Listening on" in process.stderr.readline()
            assert complete(port).reply().json["choices"][0]["text"] == " mat again"
        finally:
            process.kill()


@contextlib.contextmanager
def activated(listener, model, fault):
    """Passes the socket on as systemd does, and keeps it."""
    script = 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null'
    command = ["sh", "-c", script, "sh", fault.options["program"], "serve", model, "--device", "cpu"]
    with subprocess.Popen(
        command, stdin=listener, stderr=subprocess.PIPE, text=True, env=environment(fault.options["env"])
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_restart_refuses_nobody(model, fault):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with activated(listener, model, fault) as first:
            assert complete(port).reply().status == 200
            fault.begin("hold")
            before = complete(port)
            wait_for(
                lambda: re.search(
                    rb"^vllm:num_requests_\S+ 1$", fetch(f"http://127.0.0.1:{port}/metrics"), re.MULTILINE
                ),
                "the request",
            )
            first.terminate()
            assert any("shutting down" in line for line in first.stderr)
            during = complete(port)
            fault.end("hold")
            assert (before.reply().status, first.wait(TIMEOUT_S)) == (200, 0)
        between = complete(port)
        with activated(listener, model, fault):
            assert (during.reply().status, between.reply().status) == (200, 200)


def test_a_socket_of_the_wrong_kind_is_refused(model, fault):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as wrong, activated(wrong, model, fault) as process:
        assert "needs one TCP socket" in process.stderr.read()
        assert process.wait(TIMEOUT_S) == 1
