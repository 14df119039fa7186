"""The two primitives that Avro's framing is made of."""

from __future__ import annotations

from typing import BinaryIO


def read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise EOFError
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number is too long")


def read_long(stream: BinaryIO) -> int:
    value = read_varint(stream)
    return (value >> 1) ^ -(value & 1)


def read_exactly(stream: BinaryIO, size: int) -> bytes:
    if not 0 <= size < 1 << 31:
        raise ValueError("a length is out of range")
    if len(data := stream.read(size)) < size:
        raise EOFError
    return data
