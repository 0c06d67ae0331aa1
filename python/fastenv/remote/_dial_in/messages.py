"""The classes of the messages in the .proto files.

They are built from ``protocols.binpb``, which is protoc's description of those files: unlike
generated code, it loads in any release of protobuf. After an edit, run in this folder:

    python -m grpc_tools.protoc -I. -o protocols.binpb dial_in.proto simulator.proto
"""

from __future__ import annotations

from importlib import resources
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

VERSION = 1
PLAY = "/fastenv.dial_in.v1.Learner/Play"
PARL_SEND = "/simulator.Simulator/Send"

# gRPC sends a status in a header, and refuses headers of more than a few kilobytes.
_LONGEST_REASON = 500
_LONGEST_IDENTITY = 200


class Refusal(ValueError):
    """Why a peer's message cannot be taken, with the status that says so."""

    def __init__(
        self, reason: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    ) -> None:
        super().__init__(printable(reason))
        self.code = code


def printable(text: str) -> str:
    """A peer's text, made fit for a log or a status."""
    return "".join(each if each.isprintable() else " " for each in text[:_LONGEST_REASON])


def check_identity(identity: object) -> None:
    if not (
        isinstance(identity, str)
        and 1 <= len(identity) <= _LONGEST_IDENTITY
        and identity.isprintable()
    ):
        raise Refusal(
            f"the identity {identity!r:.60} is not valid: give 1 to {_LONGEST_IDENTITY} printable "
            "characters"
        )


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Refusal(f"the message is not a well-formed {kind.DESCRIPTOR.full_name}") from None


def _load() -> descriptor_pool.DescriptorPool:
    # A pool of our own, as the user may have loaded PARL's classes under the same names.
    pool = descriptor_pool.DescriptorPool()
    data = resources.files(__package__).joinpath("protocols.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


def _class_of(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


_POOL = _load()
FromClient = _class_of("fastenv.dial_in.v1.FromClient")
FromServer = _class_of("fastenv.dial_in.v1.FromServer")
Leaf = _class_of("fastenv.dial_in.v1.Leaf")
Value = _class_of("fastenv.dial_in.v1.Value")
ParlRequest = _class_of("simulator.Request")
ParlReply = _class_of("simulator.Reply")
