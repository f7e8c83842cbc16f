"""Our .proto files against the descriptors of the installed Ray."""

import subprocess
import sys

import pytest
from bare import SERVICES, STOCK
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FieldDescriptor as Field
from harness import ROOT
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from ray.core.generated import core_worker_pb2, node_manager_pb2

# The only messages that may lack fields. Each is read and dropped, or written new, and so none is ever passed on.
NEVER_PASSED_ON = {
    "TaskSpec",
    "TaskArg",
    "ActorCreationTaskSpec",
    "RequestWorkerLeaseReply",
    "PushTaskReply",
    "RayErrorInfo",
    "RayEvent",
    "ExportMetricsServiceResponse",
    "ResourceMetrics",
    "ScopeMetrics",
    "Metric",
    "NumberDataPoint",
    "KeyValue",
    "AnyValue",
}


def compile_ours(folder, out):
    files = [str(path.relative_to(folder)) for path in folder.glob("ray/*.proto")]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{out}", "--include_imports", *files],
        cwd=folder,
        check=True,
    )
    pool = descriptor_pool.DescriptorPool()
    return pool, [
        pool.AddSerializedFile(file.SerializeToString())
        for file in descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    ]


def syncer_messages():
    """These are in no Python file, so their descriptor is cut out of stock's binary."""
    binary = STOCK.read_bytes()
    name = binary.index(b"ray_syncer.proto\x12")
    start = binary.rindex(b"\n", 0, binary.rindex(b"src/ray", 0, name))
    file = descriptor_pb2.FileDescriptorProto.FromString(binary[start : binary.index(b"b\x06proto3", start) + 8])
    del file.dependency[:]
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())


def differences(ours, theirs, seen):
    if ours.full_name in seen:
        return
    seen.add(ours.full_name)
    if ours.name not in NEVER_PASSED_ON:
        yield from (
            f"{field.full_name} would be lost" for field in theirs.fields if field.number not in ours.fields_by_number
        )
    for field in ours.fields:
        other = theirs.fields_by_number.get(field.number)
        if not other or (other.name, other.is_repeated, other.has_presence) != (
            field.name,
            field.is_repeated,
            field.has_presence,
        ):
            yield f"{field.full_name} has another name, number or label"
        elif field.type != other.type and (field.type, other.type) != (Field.TYPE_BYTES, Field.TYPE_MESSAGE):
            yield f"{field.full_name} has another type"
        elif field.message_type:
            yield from differences(field.message_type, other.message_type, seen)
        elif field.enum_type:
            values = [{(value.name, value.number) for value in each.enum_type.values} for each in (field, other)]
            if values[0] != values[1] and not (ours.name in NEVER_PASSED_ON and values[0] < values[1]):
                yield f"{field.enum_type.full_name} has other values"


def all_differences(folder, out):
    pool, files = compile_ours(folder, out)
    syncer, seen, found = syncer_messages(), set(), []
    others = (core_worker_pb2.DESCRIPTOR, node_manager_pb2.DESCRIPTOR, metrics_service_pb2.DESCRIPTOR, syncer)
    rays = {**SERVICES, **{name: service for file in others for name, service in file.services_by_name.items()}}
    for service in (service for file in files for service in file.services_by_name.values()):
        assert service.full_name == rays[service.name].full_name
        for method in service.methods:
            theirs = rays[service.name].methods_by_name[method.name]
            found += [
                *differences(method.input_type, theirs.input_type, seen),
                *differences(method.output_type, theirs.output_type, seen),
            ]
    # Those that travel inside bytes, which no method leads to.
    for message in (message for file in files for message in file.message_types_by_name.values()):
        if message.full_name not in seen:
            theirs = syncer.message_types_by_name.get(message.name) or descriptor_pool.Default().FindMessageTypeByName(
                message.full_name
            )
            found += differences(message, theirs, seen)
    served = [pool.FindMethodByName(method.full_name) for service in SERVICES.values() for method in service.methods]
    assert len(served) == 61
    return found


def test_every_declaration_matches_ray_and_loses_nothing(tmp_path):
    assert all_differences(ROOT / "proto", tmp_path / "out") == []


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [("string repr_name = 31;", "", "would be lost"), ("uint32 pid = 16;", "int64 pid = 16;", "another type")],
)
def test_a_planted_mismatch_is_found(tmp_path, old, new, finding):
    (tmp_path / "ray").mkdir()
    for path in (ROOT / "proto/ray").iterdir():
        (tmp_path / "ray" / path.name).write_text(path.read_text().replace(old, new))
    (difference,) = all_differences(tmp_path, tmp_path / "out")
    assert finding in difference
