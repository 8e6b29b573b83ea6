"""The gRPC methods and their messages, declared here so that nothing has to be compiled.

Only the fields' numbers and types go over the wire, so messages that are alike share a name. They
are kept out of protobuf's default pool, where they would clash with a client library's.
"""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ovswap.errors import BadRequest

Field = descriptor_pb2.FieldDescriptorProto

METHODS = {
    "ServerLive": ("Empty", "Boolean"),
    "ServerReady": ("Empty", "Boolean"),
    "ServerMetadata": ("Empty", "ServerMetadata"),
    "ModelReady": ("ModelName", "Boolean"),
    "ModelMetadata": ("ModelName", "ModelMetadata"),
    "ModelInfer": ("InferRequest", "InferResponse"),
    "RepositoryIndex": ("IndexRequest", "Index"),
    "RepositoryModelLoad": ("RepositoryRequest", "RepositoryResponse"),
    "RepositoryModelUnload": ("RepositoryRequest", "RepositoryResponse"),
}
"""What each unary method takes, and what it gives."""

# Fields are numbered in order. A star marks a repeated one.
_MESSAGES = {
    "Empty": "",
    "Boolean": "bool value",
    "ModelName": "string model_name, string model_version",
    "ServerMetadata": "string name, string version, *string extensions",
    "TensorMetadata": "string name, string datatype, *int64 shape",
    "ModelMetadata": "string name, *string versions, string platform, *TensorMetadata inputs, "
    "*TensorMetadata outputs",
    "Parameter": "bool flag, int64 signed, string text, double real, uint64 unsigned",
    "NamedParameter": "string key, Parameter value",
    "Contents": "*bool bools, *int32 ints, *int64 longs, *uint32 uints, *uint64 ulongs, "
    "*float floats, *double doubles, *bytes strings",
    "Tensor": "string name, string datatype, *int64 shape, *NamedParameter parameters, "
    "Contents contents",
    "WantedOutput": "string name, *NamedParameter parameters",
    "InferRequest": "string model_name, string model_version, string id, "
    "*NamedParameter parameters, *Tensor inputs, *WantedOutput outputs, *bytes raw_inputs",
    "InferResponse": "string model_name, string model_version, string id, "
    "*NamedParameter parameters, *Tensor outputs, *bytes raw_outputs",
    "StreamResponse": "string error_message, InferResponse infer_response",
    "IndexRequest": "string repository_name, bool ready",
    "IndexEntry": "string name, string version, string state, string reason",
    "Index": "*IndexEntry models",
    # KServe puts the model's name first, where Triton has a repository's.
    "RepositoryRequest": "string first_name, string model_name, *NamedParameter parameters",
    "RepositoryResponse": "string model_name, bool done",
}


def parse(name: str, content: bytes) -> Any:
    try:
        return message_class(name).FromString(content)
    except DecodeError as error:
        raise BadRequest(f"the request is not valid: {error}") from None


def serialize(name: str, fields: dict[str, Any]) -> bytes:
    return bytes(message_class(name)(**fields).SerializeToString())


@functools.cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"inference.{name}"))


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(
        name="inference.proto", package="inference", syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Parameter":
            message.oneof_decl.add(name="choice")
        for number, declaration in enumerate(filter(None, fields.split(", ")), 1):
            kind, field_name = declaration.lstrip("*").split()
            field = message.field.add(name=field_name, number=number)
            field.label = Field.LABEL_REPEATED if declaration[0] == "*" else Field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = Field.TYPE_MESSAGE, kind
            if message.oneof_decl:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool
