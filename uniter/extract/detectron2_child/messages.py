"""The two processes send each other JSON fields and safetensors, never a pickle."""

import json
import socket
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

LENGTHS = struct.Struct("<QQ")


class Message(NamedTuple):
    fields: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def send(connection: socket.socket, message: Message) -> None:
    fields = json.dumps(message.fields).encode()
    tensors = safetensors.torch.save(
        {name: values.contiguous() for name, values in message.tensors.items()}
    )
    connection.sendall(LENGTHS.pack(len(fields), len(tensors)) + fields)
    connection.sendall(tensors)


def receive(connection: socket.socket) -> Message:
    """Wait for the next message. Raises `ConnectionError` if the other process has gone."""
    with connection.makefile("rb") as stream:

        def read(size: int) -> bytes:
            if len(content := stream.read(size)) < size:
                raise ConnectionError("The other process has closed the connection.")
            return content

        # The two take turns, so the stream's buffer never holds part of a later message.
        fields, tensors = map(read, LENGTHS.unpack(read(LENGTHS.size)))
    return Message(json.loads(fields), safetensors.torch.load(tensors))
