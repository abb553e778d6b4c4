"""Size limits for one message, far above what real producers send. Input that exceeds one is rejected."""

from streamer.model.events import MAX_LIST_ITEMS

MAX_MESSAGE_BYTES = 4 * 2**20
MAX_RECORD_BYTES = MAX_MESSAGE_BYTES + 2**20  # The message together with its key and headers.
DEAD_LETTER_PREFIX_BYTES = 1024  # The prefix that a dead letter keeps of a message that is too large for it.
MAX_NESTING_DEPTH = 1024  # The same as orjson's limit.
MAX_LIST_LENGTH = MAX_LIST_ITEMS
MAX_EVENTS_PER_MESSAGE = 10_000
MAX_EXPLODED_BYTES = 64 * 2**20  # The fields that a message's events share count once for each event.
MAX_ID_BYTES = 2048
MAX_LABEL_CHARACTERS = 256
