"""TFRecord's framing and its Example message, without TensorFlow.

A record is its length (8 bytes), that length's checksum (4), the message, and the message's checksum (4).
"""

import os
import struct
from collections.abc import Mapping
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

HEADER_BYTES, FOOTER_BYTES = 12, 4
MAX_RECORD_BYTES = 2**30

# Of tf.train.Example, only the fields that hold an image or a label. On the wire, a map is a list of entries.
_SCHEMA = """
name: "example" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "ints" number: 3 type_name: "Ints" }
}
message_type {
  name: "Entry" field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_file = descriptor_pool.DescriptorPool().AddSerializedFile(
    text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()).SerializeToString()
)
_Example = message_factory.GetMessageClass(_file.message_types_by_name["Example"])


def is_header(header: bytes) -> bool:
    return header[8:] == _checksum(header[:8])


def read_record(descriptor: int, offset: int) -> bytes:
    """The message that starts there. A ValueError says what is wrong with it."""
    header = os.pread(descriptor, HEADER_BYTES, offset)
    if not is_header(header):
        if offset == 0 and header.startswith((b"\x1f\x8b", b"\x78")):
            raise ValueError("the file is compressed, which rules out random access; write it without compression")
        raise ValueError("it is cut short, damaged or no TFRecord; copy the file again")
    (length,) = struct.unpack("<Q", header[:8])
    if length > MAX_RECORD_BYTES:
        raise ValueError(f"it has {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}")
    rest = os.pread(descriptor, length + FOOTER_BYTES, offset + HEADER_BYTES)
    message = rest[:length]
    if rest[length:] != _checksum(message):
        cause = "is cut short" if len(rest) < length + FOOTER_BYTES else "fails its checksum"
        raise ValueError(f"it {cause}; copy the file again")
    return message


def framed(message: bytes) -> bytes:
    length = struct.pack("<Q", len(message))
    return b"".join([length, _checksum(length), message, _checksum(message)])


def parse_example(message: bytes) -> dict[str, Any]:
    """Its features by key. Each has `bytes.value`, `floats.value` and `ints.value`, of which one is filled."""
    return {entry.key: entry.value for entry in _Example.FromString(message).features.entries}


def serialize_example(features: Mapping[str, bytes | int]) -> bytes:
    entries = [
        {"key": key, "value": {"bytes" if isinstance(value, bytes) else "ints": {"value": [value]}}}
        for key, value in features.items()
    ]
    return bytes(_Example(features={"entries": entries}).SerializeToString())


def crc_of(content: bytes) -> int:
    return int(google_crc32c.value(content))


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
