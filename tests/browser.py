"""Opening a page in Chromium, with no driver."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

_FLAGS = """headless disable-gpu enable-unsafe-swiftshader no-first-run disable-component-update
disable-background-networking window-size=1200,800 dump-dom"""
# It comes before the page's own scripts. A request is either refused by the policy, or timed.
_WATCHER = """<script>
const faults = [];
addEventListener("error", event => faults.push(event.message));
addEventListener("securitypolicyviolation", event => faults.push("asked for " + event.blockedURI));
const one = selector => document.querySelector(selector);
const all = selector => [...document.querySelectorAll(selector)];
function enter(control, value) {
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
  return new Promise(resolve => setTimeout(resolve, 50));
}
</script>"""
_RUNNER = """<script>
(async () => { SCRIPT })().catch(error => faults.push(error.stack)).then(value => {
  const requests = performance.getEntriesByType("resource").map(entry => entry.name);
  const text = JSON.stringify({ value, faults: [...faults, ...requests] });
  document.documentElement.dataset.outcome = text;
});
</script>"""


def in_browser(page, script, folder, screenshot=None, waits=True):
    """Open a page's text, run the body of an async function in it, and return what that returns.

    It fails if the page raises an error or asks for anything. The script may use `one`, `all` and
    `await enter(control, value)`. The page's clock is real only if it never `waits`.
    """
    head, body = page.split("<body>", 1)
    file = folder / "page.html"
    file.write_text(f"{head}<body>{_WATCHER}{body}{_RUNNER.replace('SCRIPT', script)}", "utf-8")
    flags = [*_FLAGS.split(), f"user-data-dir={folder / 'profile'}"]
    flags += ["no-sandbox"] * (os.geteuid() == 0) + ["virtual-time-budget=5000"] * waits
    flags += [f"screenshot={screenshot}"] * bool(screenshot)
    words = ["chromium", *(f"--{flag}" for flag in flags), file.as_uri()]
    dom = subprocess.run(words, capture_output=True, text=True, timeout=300, check=True).stdout
    outcome = json.loads(html.unescape(re.search('data-outcome="([^"]*)"', dom)[1]))
    assert outcome["faults"] == []
    return outcome.get("value")
