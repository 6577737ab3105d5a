"""The status page and the plan's report. Each is one file that loads nothing else.

Names, paths and rows reach a page only as JSON, and its script puts them in as text.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

COMMON_SCRIPTS = "parts.js", "update.js", "charts.js"
DOCUMENT = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Headrace</title>
<style>{style}</style>
<body>
<noscript>This page draws itself with JavaScript. The command line gives the same figures.</noscript>
<main></main>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


class Document(NamedTuple):
    html: str
    policy: str  # its Content-Security-Policy


def status_page(status: Mapping[str, object]) -> Document:
    return _document("status.js", status, "; connect-src 'self'")


def plan_report(plan: Mapping[str, object]) -> Document:
    return _document("report.js", plan, "")


def _document(own_script: str, data: Mapping[str, object], more_policy: str) -> Document:
    def read(*names: str) -> str:
        return "\n".join(resources.files(__name__).joinpath(name).read_text("utf-8") for name in names)

    style = read("uplot/uPlot.min.css", "style.css")
    licence = f"/* uPlot, which draws the charts:\n\n{read('uplot/LICENSE')}\n*/"
    script = f'"use strict";\n{licence}\n' + read("uplot/uPlot.iife.min.js", *COMMON_SCRIPTS, own_script)
    policy = f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}{more_policy}"
    embedded = json.dumps(data).replace("<", "\\u003c")  # or a name could end the element
    return Document(DOCUMENT.format(policy=policy, style=style, data=embedded, script=script), policy)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
