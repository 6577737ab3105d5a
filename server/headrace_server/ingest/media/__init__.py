"""Audio and other files that rows refer to. The cache holds only the references, and feeders read the files."""
