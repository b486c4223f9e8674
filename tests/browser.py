"""Drives a page in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

_HELPERS = """
const one = (query) => document.querySelector(query);
const all = (query) => [...document.querySelectorAll(query)];
const type = (text) => { one("#search").value = text; one("#search").oninput(); };
const enter = () => one("#search").dispatchEvent(new KeyboardEvent("keydown", {key: "Enter"}));
const click = (item) => item.dispatchEvent(new MouseEvent("click"));
const visible = (item) => {
    const {x, y, width, height} = item.getBoundingClientRect();
    return item.contains(document.elementFromPoint(x + width / 2, y + height / 2));
};
"""


def evaluate(page, script):
    """What the body of a JavaScript function returns, once the page has loaded."""
    driven = page.with_name("driven.html")
    ending = f"""<script>{{ {_HELPERS}
        let result;
        try {{ result = (() => {{ {script} }})(); }} catch (error) {{ result = error.stack; }}
        document.body.replaceChildren(`RESULT${{JSON.stringify(result)}}END`);
    }}</script>"""
    driven.write_text(page.read_text("utf-8") + ending, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1400,900", "--dump-dom"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent}/profile"]
    dom = subprocess.check_output(
        ["chromium", *flags, driven], timeout=120, encoding="utf-8", stderr=subprocess.DEVNULL
    )
    return json.loads(html.unescape(re.search(r"RESULT(.*)END", dom, re.DOTALL)[1]))
