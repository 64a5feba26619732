"""NRI's two layers of framing: ttrpc messages, cut into the frames of a multiplexed socket. No I/O."""

import struct

import msgspec

PLUGIN_CHANNEL = 1  # The runtime calls the plugin.
RUNTIME_CHANNEL = 2  # The plugin calls the runtime.
REQUEST = 1
RESPONSE = 2

_FRAME = struct.Struct(">II")  # Channel, length.
_MESSAGE = struct.Struct(">IIBB")  # Length, stream, kind, flags.

MAX_MESSAGE = 4 << 20  # ttrpc's own limit.
MAX_FRAME = MAX_MESSAGE + _MESSAGE.size
MAX_SENT_FRAME = 4096  # The runtime reads a frame into a buffer of this size, and hangs up on a longer one.


class ProtocolError(Exception):
    """The peer broke the protocol, so nothing more on this connection can be trusted."""


class Message(msgspec.Struct, frozen=True):
    channel: int
    stream: int  # A reply repeats its request's.
    kind: int
    body: bytes


def encode(message: Message, frame_size: int = MAX_SENT_FRAME) -> list[bytes]:
    data = _MESSAGE.pack(len(message.body), message.stream, message.kind, 0) + message.body
    pieces = (data[start : start + frame_size] for start in range(0, len(data), frame_size))
    return [_FRAME.pack(message.channel, len(piece)) + piece for piece in pieces]


class Parser:
    """Takes a connection's bytes, cut anywhere. An oversized length is refused as soon as it is read."""

    def __init__(self, max_frame: int = MAX_FRAME) -> None:
        self._max_frame = max_frame
        self._unframed = bytearray()
        self._channels = {PLUGIN_CHANNEL: bytearray(), RUNTIME_CHANNEL: bytearray()}

    def feed(self, data: bytes) -> list[Message]:
        """Return the messages that `data` completes, or raise ProtocolError."""
        self._unframed += data
        messages = []
        while len(self._unframed) >= _FRAME.size:
            channel, length = _FRAME.unpack_from(self._unframed)
            if length > self._max_frame:
                raise ProtocolError(f"a frame of {length} bytes is past the limit of {self._max_frame}")
            end = _FRAME.size + length
            if len(self._unframed) < end:
                break
            if channel in self._channels:  # The runtime too drops frames of other channels.
                self._channels[channel] += self._unframed[_FRAME.size : end]
                messages += self._take_messages(channel)
            del self._unframed[:end]
        return messages

    def _take_messages(self, channel: int) -> list[Message]:
        pending = self._channels[channel]
        messages = []
        while len(pending) >= _MESSAGE.size:
            length, stream, kind, _ = _MESSAGE.unpack_from(pending)
            if length > MAX_MESSAGE:
                raise ProtocolError(f"a message of {length} bytes is past the limit of {MAX_MESSAGE}")
            end = _MESSAGE.size + length
            if len(pending) < end:
                break
            messages.append(Message(channel, stream, kind, bytes(pending[_MESSAGE.size : end])))
            del pending[:end]
        return messages
