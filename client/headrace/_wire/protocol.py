"""What both ends of the protocol agree on beyond the .proto."""

IGNORED_LABEL = -100

MAX_FRAME_BYTES = 2**30
MAX_REQUEST_BYTES = 8 * 2**20
# Only a read of several times this gets frames above gRPC's default limit on a message.
USUAL_READ_BYTES = 16 * 2**20

# Trailing metadata of a failed call: the name of the error's class, and its whole message.
ERROR_KEY = "headrace-error"
MESSAGE_KEY = "headrace-message-bin"

# A frozen peer is noticed in about two of these.
KEEPALIVE_MS = 5000
