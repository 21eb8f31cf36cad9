"""Drives one tab of headless Chromium through its DevTools pipe, with nothing but the standard library."""

import base64
import json
import os
import select
import shutil
import subprocess
import tempfile
from typing import Any, Self

from tests.e2e.server import TIMEOUT_S, wait_for

CHROMIUM = shutil.which("chromium")

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # It needs namespaces that containers lack, and the only page is ours.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self) -> None:
        assert CHROMIUM
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Chromium reads commands from descriptor 3, and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*shell, CHROMIUM, *FLAGS, f"--user-data-dir={self._profile.name}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._unread = b""
        self._n_calls = 0
        self._session: dict[str, str] = {}
        self.events: list[Any] = []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ["Runtime", "Log", "Network"]:
            self.call(f"{domain}.enable")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate(timeout=TIMEOUT_S)  # It exits when its pipe closes.
        self._profile.cleanup()

    def _receive(self) -> Any:
        assert self._process.stdout
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIMEOUT_S)[0], "Chromium does not answer"
            data = os.read(self._process.stdout.fileno(), 1 << 20)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def call(self, method: str, **params: Any) -> Any:
        assert self._process.stdin
        self._n_calls += 1
        command = {"id": self._n_calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != self._n_calls:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def open(self, url: str, width: int = 1280, height: int = 760) -> None:
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.call("Page.navigate", url=url)
        self.wait_until("document.readyState === 'complete' && location.href.startsWith(args[0])", url)

    def run(self, script: str, *args: Any) -> Any:
        """The value of the script's last expression, awaited. It can use `args`, and `$` for a selector."""
        source = f"{{ const args = {json.dumps(args)}, $ = (s) => document.querySelector(s); {script} }}"
        reply = self.call("Runtime.evaluate", expression=source, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def wait_until(self, script: str, *args: Any) -> Any:
        return wait_for(lambda: self.run(script, *args), script)

    def paint(self) -> None:
        self.run("new Promise((done) => requestAnimationFrame(done))")

    def text(self, selector: str) -> str:
        self.paint()
        return str(self.run("$(args[0]).textContent", selector))

    def point(self, selector: str, at: tuple[float, float] | None = None, clicks: bool = False) -> None:
        """Moves the mouse to the middle of an element, or to a point within it."""
        self.paint()
        box = self.run("$(args[0]).getBoundingClientRect().toJSON()", selector)
        assert box["width"] > 0, f"{selector} is not shown"
        x, y = at or (box["width"] / 2, box["height"] / 2)
        place = {"x": box["x"] + x, "y": box["y"] + y}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        for kind in ["mousePressed", "mouseReleased"] if clicks else []:
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def click(self, selector: str) -> None:
        self.point(selector, clicks=True)

    def fill(self, selector: str, text: str) -> None:
        self.run("$(args[0]).focus(); $(args[0]).select()", selector)
        self.call("Input.insertText", text=text)

    def press(self, key: str) -> None:
        for kind in ["keyDown", "keyUp"]:
            self.call("Input.dispatchKeyEvent", type=kind, key=key)

    def set_scheme(self, scheme: str) -> None:
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self) -> bytes:
        self.paint()
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
