"""XLA's HloModuleProto as JSON. jaxlib has no Python class for it, but its library holds the schema."""

import functools
import mmap
from typing import Any

from torch_ext._backend import xla
from torch_ext._base.errors import MissingExtraError

_LAST_FIELD = b"b\x06proto3"  # of a FileDescriptorProto


@functools.cache
def _module_class() -> Any:
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError as error:
        advice = 'Install it from a clone of torch_ext: pip install ".[xla]"'
        raise MissingExtraError.at("This needs protobuf, which comes with the xla extra", advice) from error
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(library: mmap.mmap, name: str) -> None:
        # A file's descriptor has its name as the first field, and its package as the second.
        start = library.find(b"\n" + bytes([len(name)]) + name.encode() + b"\x12")
        end = library.find(_LAST_FIELD, start) + len(_LAST_FIELD)
        file = descriptor_pb2.FileDescriptorProto.FromString(library[start:end])
        for dependency in file.dependency:
            if dependency not in added:
                add(library, dependency)
        pool.Add(file)
        added.add(name)

    with xla.library_path().open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as library:
        add(library, "xla/service/hlo.proto")
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("xla.HloModuleProto"))


def hlo_json(proto: bytes) -> str:
    module = _module_class().FromString(proto)
    from google.protobuf import json_format

    return str(json_format.MessageToJson(module))
