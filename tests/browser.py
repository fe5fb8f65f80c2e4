"""Opens a report in headless Chromium, without a network."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

requires_browser = pytest.mark.skipif(
    not shutil.which("chromium"), reason="Chromium is not installed"
)

_ERROR_SCRIPT = """<script>const errors = []; alert = errors.push;
  addEventListener("error", event => errors.push(event.message), true);</script>"""
_INSPECTION_SCRIPT = """<script>addEventListener("load", () => {
  document.querySelectorAll("details").forEach(details => { details.open = true; });
  const root = document.documentElement;
  parent.postMessage({
    value: (() => { %s })(),
    errors,
    fetched: performance.getEntriesByType("resource").length,
    broken: [...document.images].filter(image => !image.naturalWidth).length,
    overflow: root.scrollWidth - root.clientWidth,
  }, "*");
});</script>"""
_FRAME_PAGE = """<pre></pre><script>addEventListener("message", event => {
  document.querySelector("pre").append(`RESULT${JSON.stringify(event.data)}\\n`); });</script>%s"""


def inspect_report(report_path, directory, function_body="return null"):
    """Assert that a page has no error or horizontal overflow at a phone's and a laptop's width.

    Returns the value of the JavaScript `function_body`.
    """
    page = report_path.read_text(encoding="utf-8")
    assert not re.search(r"(src|href)=.(?!data:|#)|url\(|@import", page)
    page = page.replace("<title>", f"{_ERROR_SCRIPT}<title>")
    (directory / "page.html").write_text(
        page.replace("</body>", _INSPECTION_SCRIPT % function_body), encoding="utf-8"
    )
    # A headless window cannot be as narrow as a phone, but a frame can.
    frames = "".join(f'<iframe src="page.html" width="{width}"></iframe>' for width in (360, 1280))
    (directory / "frames.html").write_text(_FRAME_PAGE % frames, encoding="utf-8")
    command = [
        *("chromium", "--headless", "--disable-gpu", "--disable-background-networking"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *("--enable-logging=stderr", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *(f"--user-data-dir={directory / 'profile'}", "--virtual-time-budget=2000"),
        *("--dump-dom", directory / "frames.html"),
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    states = [
        json.loads(html.unescape(text)) for text in re.findall(r"RESULT(\{.*\})", process.stdout)
    ]
    values = [state.pop("value") for state in states]
    assert states == 2 * [{"errors": [], "fetched": 0, "broken": 0, "overflow": 0}]
    assert "CONSOLE" not in process.stderr
    return values[0]
