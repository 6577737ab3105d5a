"""The cache: immutable blocks, and sealed records that name them. docs/formats.md describes the files."""
