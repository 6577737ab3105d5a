"""The versions that a client and a server compare."""

VERSION = "0.1.0"

# Raised only when an older peer could misread a message. New fields do not raise it.
PROTOCOL = 1
OLDEST_PROTOCOL = 1
