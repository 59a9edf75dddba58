import pytest


@pytest.fixture
def chat(wire):
    """A stream with the contents 0 to 9, the even ones in `room.a` and the odd ones in `room.b`. Gives their ids."""
    wire.declare("chat", bindings=["room.#"], retain=3600)
    for number in range(10):
        wire.publish(number, "room.b" if number % 2 else "room.a")
    return [message["id"] for message in wire.command("history", queue="chat")]
