"""A pytest plugin that gives aio-pika's suite the broker in the environment, where it would start a container."""

import os
from types import SimpleNamespace

from tests import docker_client


class Client:
    def __init__(self, _): ...

    def run(self, *_, **__):
        port = int(os.environ["RABBITMQ_5672_TCP"])
        return SimpleNamespace(id="", host=os.environ["RABBITMQ_HOST"], ports={"5672/tcp": port})

    def kill(self, _): ...

    remove = kill


docker_client.check_docker_available, docker_client.DockerClient = lambda: None, Client
