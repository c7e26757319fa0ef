"""Opening a page in Chromium, which is driven through a pipe by its DevTools protocol."""

import base64
import json
import os
import shutil
import subprocess
import threading

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

_FLAGS = """headless disable-gpu enable-unsafe-swiftshader no-first-run disable-component-update
disable-background-networking remote-debugging-pipe"""
_SECONDS = 200
_TOOLS = """
const one = selector => document.querySelector(selector);
const all = selector => [...document.querySelectorAll(selector)];
function enter(control, value) {
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
  return new Promise(resolve => setTimeout(resolve, 25));
}
"""


class _Tab:
    def __init__(self, process):
        self.process, self.events, self.unread, self.session = process, [], b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        return self.wait(lambda reply: "id" in reply)["result"]

    def wait(self, is_wanted):
        while True:
            while b"\0" not in self.unread:
                more = self.process.stdout.read1()
                assert more, "Chromium ended, or took too long."
                self.unread += more
            text, self.unread = self.unread.split(b"\0", 1)
            self.events.append(json.loads(text))
            if is_wanted(self.events[-1]):
                return self.events[-1]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]


def in_browser(page, script, folder, screenshot=None):
    """Open a page's text, run the body of an async function in it, and return what that returns.

    It fails if the page raises an error, asks for anything or breaks its own security policy. The
    script may use `one(selector)`, `all(selector)` and `await enter(control, value)`.
    """
    (file := folder / "page.html").write_text(page, "utf-8")
    flags = [*_FLAGS.split(), f"user-data-dir={folder / 'profile'}"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    # Chromium reads descriptor 3 and writes 4.
    words = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >/dev/null 2>&1', "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*words, *(f"--{flag}" for flag in flags)], **pipes) as process:
        (timer := threading.Timer(_SECONDS, process.kill)).start()
        try:
            return _visit(_Tab(process), file.as_uri(), script, screenshot)
        finally:
            process.stdin.close()  # which makes it quit
            process.wait()
            timer.cancel()


def _visit(tab, url, script, screenshot):
    for domain in ("Page", "Network", "Runtime", "Log"):
        tab.call(f"{domain}.enable")
    screen = {"width": 1200, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    tab.call("Emulation.setDeviceMetricsOverride", **screen)
    tab.call("Page.navigate", url=url)
    tab.wait(lambda event: event.get("method") == "Page.loadEventFired")
    expression = f"(async () => {{ {_TOOLS} {script} }})()"
    reply = tab.call(
        "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
    )
    if screenshot:
        screenshot.write_bytes(base64.b64decode(tab.call("Page.captureScreenshot")["data"]))
    assert [reply.get("exceptionDetails"), *tab.heard("Runtime.exceptionThrown")] == [None]
    requests = [each["request"]["url"] for each in tab.heard("Network.requestWillBeSent")]
    assert [each for each in requests if not each.startswith("data:")] == [url]
    assert [e for e in tab.heard("Log.entryAdded") if e["entry"]["source"] == "security"] == []
    return reply["result"].get("value")
