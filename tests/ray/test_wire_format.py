"""Our .proto files against the descriptors of the installed Ray, which may be any release that we accept."""

import subprocess
import sys

import pytest
from bare import SERVICES, STOCK
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FieldDescriptor as Field
from harness import ROOT
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from ray.core.generated import core_worker_pb2, events_event_aggregator_service_pb2, node_manager_pb2
from testbed import MINOR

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
    "ActorDefinitionEvent",
    # Older releases have more fields in these, which their Python does not read.
    *(["ResourcesData", "GetAllResourceUsageReply", "CancelWorkerLeaseReply"] if MINOR < 61 else []),
}

# The first and the last minor release of each service, method, message or field that not all of them have.
SPANS = {
    "ControlPlanePubSubGcsService": (56, 61),
    "ObservabilityPubSubService": (56, 61),
    "InternalPubSubGcsService": (52, 55),
    "JobInfoGcsService.ReportJobError": (52, 55),
    "NodeManagerService.CancelResourceReserve": (52, 55),
    "NodeManagerService.RemovePlacementGroupBundles": (56, 61),
    "AutoscalerStateService.ResizeRayletResourceInstances": (55, 61),
    "CancelResourceReserveRequest": (52, 55),
    "CancelResourceReserveReply": (52, 55),
    "ResourcesData.cluster_full_of_actors_detected": (52, 52),
    "CommandsSyncMessage.cluster_full_of_actors_detected": (52, 52),
}
# What the GCS translates at its edge, or never reads, by the last minor release that differs so.
TRANSLATED = {
    "PlacementGroupTableData.topology_assignments": 56,
    "PlacementGroupTableData.topology_strategy": 56,
    "RaySyncer.StartSync": 52,
    # Only the values that every release has alike are written.
    "ErrorType": 54,
}


def is_in_this_release(name):
    first, last = SPANS.get(name, (52, 61))
    return first <= MINOR <= last


def renumbered(owner, number):
    """A number of ours, as this release has it."""
    is_shifted = owner == "ChannelType" or (owner == "PubMessage" and number > 2)
    return number + (is_shifted and MINOR <= 56)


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
    numbers = {renumbered(ours.name, field.number): field for field in ours.fields}
    if ours.name not in NEVER_PASSED_ON:
        lost = (field for field in theirs.fields if field.number not in numbers)
        # Only workers publish this, to each other.
        yield from (f"{it.full_name} would be lost" for it in lost if it.name != "worker_object_eviction_message")
    for number, field in numbers.items():
        name, other = f"{ours.name}.{field.name}", theirs.fields_by_number.get(number)
        # An older release skips a field that it does not know.
        is_unknown = not other and field.name not in theirs.fields_by_name
        if MINOR <= TRANSLATED.get(name, 0) or (is_unknown and (MINOR < 61 or not is_in_this_release(name))):
            continue
        shape = field.name, field.is_repeated, field.has_presence
        if not other or (other.name, other.is_repeated, other.has_presence) != shape:
            yield f"{field.full_name} has another name, number or label"
        elif field.type != other.type and (field.type, other.type) != (Field.TYPE_BYTES, Field.TYPE_MESSAGE):
            if not (ours.name == "TaskLogInfo" and MINOR <= 57 and other.type == Field.TYPE_INT32):
                yield f"{field.full_name} has another type"
        elif field.message_type:
            yield from differences(field.message_type, other.message_type, seen)
        elif field.enum_type and MINOR > TRANSLATED.get(field.enum_type.name, 0):
            yield from enum_differences(field.enum_type, other.enum_type, ours.name in NEVER_PASSED_ON)


def enum_differences(ours, theirs, may_lack_values):
    own = {(value.name, renumbered(ours.name, value.number)) for value in ours.values}
    other = {(value.name, value.number) for value in theirs.values if value.name != "WORKER_OBJECT_EVICTION"}
    newer = {(name, number) for name, number in own if MINOR < 61 and number not in theirs.values_by_number}
    if not (own - newer <= other and (may_lack_values or other <= own)):
        yield f"{ours.full_name} has other values"


def all_differences(folder, out):
    pool, files = compile_ours(folder, out)
    syncer, seen, found = syncer_messages(), set(), []
    modules = core_worker_pb2, node_manager_pb2, metrics_service_pb2, events_event_aggregator_service_pb2
    others = (*(module.DESCRIPTOR for module in modules), syncer)
    rays = {**SERVICES, **{name: service for file in others for name, service in file.services_by_name.items()}}
    for service in (service for file in files for service in file.services_by_name.values()):
        assert (service.name in rays) == is_in_this_release(service.name)
        for method in service.methods if service.name in rays else []:
            name, theirs = f"{service.name}.{method.name}", rays[service.name].methods_by_name.get(method.name)
            assert bool(theirs) == is_in_this_release(name), name
            if theirs and MINOR > TRANSLATED.get(name, 0):
                assert method.full_name == theirs.full_name
                found += differences(method.input_type, theirs.input_type, seen)
                found += differences(method.output_type, theirs.output_type, seen)
    # Those that travel inside bytes, which no method leads to.
    for message in (message for file in files for message in file.message_types_by_name.values()):
        if message.full_name not in seen and is_in_this_release(message.name):
            try:
                theirs = syncer.message_types_by_name.get(message.name)
                theirs = theirs or descriptor_pool.Default().FindMessageTypeByName(message.full_name)
            except KeyError:
                found += [f"{message.full_name} is not Ray's"] * (MINOR == 61)
            else:
                found += differences(message, theirs, seen)
    served = [pool.FindMethodByName(method.full_name) for service in SERVICES.values() for method in service.methods]
    assert len(served) == (61 if MINOR >= 56 else 58 if MINOR == 55 else 57)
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
