import subprocess
import sys

from google.protobuf import descriptor_pb2

from hanmq.protocol import hanmq_pb2
from tests.support.served import ROOT


def test_the_generated_code_is_that_of_the_published_proto(tmp_path):
    out = tmp_path / "descriptors"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{out}", "hanmq/protocol/hanmq.proto"]
    subprocess.run(command, cwd=ROOT, check=True)
    [published] = descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    for message in published.message_type:
        for field in message.field:
            field.ClearField("json_name")
    assert published == descriptor_pb2.FileDescriptorProto.FromString(hanmq_pb2.DESCRIPTOR.serialized_pb)
