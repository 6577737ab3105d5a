"""Token files, which are read in place. Their blocks say only where rows lie, and hold no token.

finding.py tells which of a source's files they are, headers.py how each is laid out, and scanning.py makes the blocks.
table.py then gives rows as if the blocks held them, with ranges.py reading the bytes.
"""
