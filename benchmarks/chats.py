"""Real chats, built once into benchmarks/data/chats.jsonl. Building needs pip.

They are the conversations between people of the Chit-Chat Challenge, which the Perception, Control and Cognition
lab of Brigham Young University publishes on PyPI as `chitchat-dataset`, under the MIT licence. See Will Myers, Tyler
Etchart and Nancy Fulda, "Conversational Scaffolding: An Analogy-Based Approach to Response Prioritization in
Open-Domain Dialogs", 2020.
"""

import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.corpus import DATA

PACKAGE = "chitchat-dataset==0.9.0"


def chats() -> Path:
    """A file with the `messages` of one chat on each line. Whoever speaks first is the user."""
    path = DATA / "chats.jsonl"
    if not path.exists():
        DATA.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DATA) as folder:
            fetch = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder, PACKAGE]
            subprocess.run([sys.executable, "-m", "pip", *fetch], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                conversations = json.loads(wheel.read("chitchat_dataset/dataset.json")).values()
            rows = [{"messages": _messages(each["messages"])} for each in conversations if len(each["messages"]) > 1]
            draft = Path(folder, path.name)
            draft.write_text("".join(json.dumps(row) + "\n" for row in rows))
            draft.replace(path)
    return path


def _messages(turns: list[list[dict]]) -> list[dict]:
    return [
        {"role": ("user", "assistant")[number % 2], "content": "\n".join(line["text"] for line in turn)}
        for number, turn in enumerate(turns)
    ]
