"""Seeded texts that are hard for a tokenizer."""

import os
import random
import string
import sys
import unicodedata

# How many each test compares. For a thorough run: ODD_STRINGS=1000000 pytest --timeout=0.
COUNT = int(os.environ.get("ODD_STRINGS", "3000"))

EVERY = [chr(number) for number in range(sys.maxunicode + 1) if not 0xD800 <= number < 0xE000]
ASSIGNED = [own for own in EVERY if unicodedata.category(own) not in ("Cn", "Co")]
SPACES = [own for own in ASSIGNED if own.isspace() or unicodedata.category(own) in ("Zs", "Cf", "Cc")]
BY_CATEGORY: dict[str, list[str]] = {}
for each in ASSIGNED:
    BY_CATEGORY.setdefault(unicodedata.category(each), []).append(each)
CATEGORIES = list(BY_CATEGORY.values())
# Those that normalizing or a change of case turns into ASCII, or joins to it.
TRICKY = (
    "\u0338\u0301\u0323\u0307\u212a\u017f\u037e\u1fef\u0130\u03a3\u2260\u00a8\u2000\u00a0\u0085\ufffd\u1100\u1161\x00"
)
WORDS = "the The THE mill unbelievably aaaaaaa ababab 's 't 're 'VE 'm 'll 'd ' '' don't 1913 3.14 слово 水車".split()  # noqa: SIM905


def odd_texts(count, seed, tokens=()):
    """`tokens` are put in whole, and in parts."""
    chance = random.Random(seed)
    tokens = list(tokens) or ["<s>"]

    def run(characters, most=3):
        return "".join(chance.choices(characters, k=chance.randint(1, most)))

    kinds = [
        lambda: chance.choice(WORDS),
        lambda: " ",
        lambda: " " + chance.choice(WORDS),
        lambda: run(string.ascii_letters),
        lambda: run(chance.choice(["etaoinshr", "ab", "s"]), 30),
        lambda: run(string.digits, 7),
        lambda: run(string.punctuation),
        lambda: run("  \n\r\t", 5),
        lambda: run(SPACES, 2),
        lambda: run(TRICKY, 2),
        lambda: run(chance.choice(CATEGORIES)),
        lambda: chance.choice(chance.choice([EVERY, ASSIGNED])),
        lambda: chance.choice(tokens),
        lambda: (own := chance.choice(tokens))[: chance.randint(0, len(own))].swapcase(),
        lambda: "x" * chance.randint(95, 105) * (chance.random() < 0.05),
    ]
    return ["".join(kind() for kind in chance.choices(kinds, k=chance.randint(0, 10))) for _ in range(count)]
