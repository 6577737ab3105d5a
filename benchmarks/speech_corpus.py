"""Real speech and real images, built once from Debian's packages into benchmarks/data/.

speech   Asterisk's telephone prompts: two hours in five languages, as 16 kHz FLAC files and a NeMo manifest.
         The recordings are under CC BY-SA 3.0 and CC BY 3.0, and the files COPYRIGHT-* credit their speakers.
stamps   Tux Paint's stamps: PNG files of unequal size, each with a caption. COPYRIGHT credits their artists.

Building needs apt-get, dpkg, av, soundfile and Pillow. `python -m benchmarks.speech_corpus` builds both.
"""

import gzip
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.corpus import DATA, _unpack

LANGUAGES = "en", "es", "fr", "it", "ru"
RATE = 16_000
STAGE_DIRECTION = re.compile(r"\[[^]]*]|\([^)]*\)|<[^>]*>")


def speech(languages: Sequence[str] = LANGUAGES) -> Path:
    """The manifest, whose fields are `audio_filepath`, `duration`, `text` and `lang`."""
    # Only the G.722 packages are recorded at 16 kHz.
    packages = [f"asterisk-core-sounds-{language}{part}" for language in languages for part in ("", "-g722")]
    return _built("-".join(["speech", *languages]), packages, lambda root, out: _prompts(root, out, languages))


def stamps() -> Path:
    """The manifest, whose fields are `image_path`, `height`, `width`, `caption` and `topic`."""
    return _built("stamps", ["tuxpaint-stamps-default"], _stamps)


def _built(name: str, packages: list[str], rows_of: Callable[[Path, Path], Iterator[dict]]) -> Path:
    if not (manifest := DATA / name / "manifest.jsonl").exists():
        DATA.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DATA) as folder:
            (out := Path(folder, name)).mkdir()
            lines = [
                json.dumps(row, ensure_ascii=False) + "\n" for row in rows_of(_unpack(packages, Path(folder)), out)
            ]
            (out / manifest.name).write_text("".join(lines), "utf-8")
            try:
                out.rename(manifest.parent)
            except OSError:
                if not manifest.exists():  # or else another process was faster
                    raise
    return manifest


def _prompts(root: Path, out: Path, languages: Sequence[str]) -> Iterator[dict]:
    import av
    import soundfile

    for language in languages:
        documents = root / "usr/share/doc" / f"asterisk-core-sounds-{language}"
        shutil.copyfile(documents / "copyright", out / f"COPYRIGHT-{language}")
        with gzip.open(documents / f"core-sounds-{language}.txt.gz", "rt", encoding="utf-8-sig") as script:
            said = {name.strip(): words for name, _, words in (line.partition(":") for line in script)}
        voice = next(root.glob(f"usr/share/asterisk/sounds/{language}_*"))
        for recording in sorted(voice.rglob("*.g722")):
            name = recording.relative_to(voice).with_suffix("")
            text = " ".join(STAGE_DIRECTION.sub(" ", said.get(name.as_posix(), "")).split())
            if not text or name.parent.name == "silence" or not (content := recording.read_bytes()):
                continue
            frames = av.CodecContext.create("g722", "r")
            frames.layout = "mono"
            samples = np.concatenate([frame.to_ndarray().ravel() for frame in frames.decode(av.Packet(content))])
            (path := out / language / f"{name}.flac").parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, samples, RATE)
            where = path.relative_to(out).as_posix()
            yield {"audio_filepath": where, "duration": len(samples) / RATE, "text": text, "lang": language}


def _stamps(root: Path, out: Path) -> Iterator[dict]:
    from PIL import Image

    shutil.copyfile(root / "usr/share/doc/tuxpaint-stamps-default/copyright", out / "COPYRIGHT")
    folder = root / "usr/share/tuxpaint/stamps"
    for picture in sorted(folder.rglob("*.png")):
        if not (captions := picture.with_suffix(".txt")).is_file():
            continue
        name = picture.relative_to(folder)
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with Image.open(shutil.copyfile(picture, out / name)) as image:
            width, height = image.size
        caption = captions.read_text("utf-8", "replace").partition("\n")[0].strip()
        yield {
            "image_path": name.as_posix(),
            "height": height,
            "width": width,
            "caption": caption,
            "topic": name.parts[0],
        }


if __name__ == "__main__":
    print(speech(), stamps(), sep="\n")
