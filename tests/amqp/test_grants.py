"""Each way to read, write or change something over AMQP, for a user who may and one who may not."""

import time

import jwt
import pytest
from pika.spec import Basic, Connection, Exchange, Queue

from hanmq.testing import Broker
from tests.support.amqp import Closed

SECRET = "s" * 32
USERS = {
    "shop": {"token": "shop", "publish": ["shop.#"], "subscribe": ["shop.#"], "exchanges": ["shop.x"]},
    "chief": {"token": "chief", "publish": ["shop.#"], "manage": ["shop.#"], "exchanges": ["shop.x", "shop.y"]},
}
CONFIG = {
    "token": "root",
    "token_secret": SECRET,
    "users": USERS,
    "exchanges": {"shop.x": {}, "bank.x": {}},
    "queues": {"bank": {}, "shop.fixed": {}},
}


def dying_to(exchange, key=None):
    return {"x-dead-letter-exchange": exchange} | ({"x-dead-letter-routing-key": key} if key else {})


def own(channel):
    return channel.declare(exclusive=True).queue


FORBIDDEN = {
    "publish by name": ("shop", lambda c: c.publish("", "bank")),
    "publish by topic": ("shop", lambda c: c.publish("", "bank", "amq.topic")),
    "publish by the default's other name": ("shop", lambda c: c.publish("", "bank", "amq.default")),
    "publish to an exchange": ("shop", lambda c: c.publish("", "shop.a", "bank.x")),
    "publish to a built-in exchange": ("shop", lambda c: c.publish("", "shop.a", "amq.fanout")),
    "CC": ("shop", lambda c: c.publish("", "shop.a", headers={"CC": ["bank"]})),
    "BCC": ("shop", lambda c: c.publish("", "shop.a", "amq.topic", headers={"BCC": ["shop.b", "bank"]})),
    "consume": ("shop", lambda c: c.consume("bank")),
    "get": ("shop", lambda c: c.get("bank")),
    "get dead letters": ("shop", lambda c: c.get("dead-letter")),
    "get as a manager": ("chief", lambda c: c.get("shop.fixed")),
    "declare": ("shop", lambda c: c.declare("bank")),
    "declare with a bar": ("shop", lambda c: c.declare("shop.a|bank")),
    "declare an exchange": ("shop", lambda c: c.exchange("shop.new")),
    "bind to others' keys": ("shop", lambda c: c.bind(own(c), "amq.topic", "#")),
    "bind to others' exchange": ("shop", lambda c: c.bind(own(c), "bank.x", "shop.a")),
    "bind others' queue": ("shop", lambda c: c.bind("bank", "amq.topic", "shop.a")),
    "bind an admin's queue": ("shop", lambda c: c.bind("shop.fixed", "amq.topic", "shop.a")),
    "unbind an admin's": ("shop", lambda c: c.call(Queue.Unbind(0, "shop.fixed", "amq.topic", "shop.fixed"))),
    "purge": ("shop", lambda c: c.call(Queue.Purge(0, "shop.fixed"))),
    "delete": ("shop", lambda c: c.call(Queue.Delete(0, "shop.fixed"))),
    "delete an exchange": ("chief", lambda c: c.call(Exchange.Delete(0, "bank.x"))),
    "dead-letter by name": ("shop", lambda c: c.declare("", dying_to("", "bank"))),
    "dead-letter with any key": ("shop", lambda c: c.declare("shop.d", dying_to("amq.topic"))),
    "dead-letter to an exchange": ("shop", lambda c: c.declare("shop.d", dying_to("bank.x", "shop.a"))),
    "dead-letter what it may not read": ("chief", lambda c: c.declare("shop.d", dying_to("shop.x"))),
    "read by a bound exchange": ("chief", lambda c: c.call(Exchange.Bind(0, "shop.x", "amq.topic", "bank"))),
    "write by a bound exchange": ("chief", lambda c: c.call(Exchange.Bind(0, "bank.x", "shop.x", "#"))),
    "write by an alternate": ("chief", lambda c: c.exchange("shop.y", arguments={"alternate-exchange": ""})),
}


@pytest.fixture(scope="module")
def broker():
    with Broker(CONFIG) as broker:
        yield broker


@pytest.mark.parametrize("name", FORBIDDEN)
def test_it_is_refused(broker, amqp, name):
    (token, action), root = FORBIDDEN[name], amqp(broker, "root").channel()
    with pytest.raises(Closed, match=f"channel 403.*The user '{token}' may not"):
        action(amqp(broker, token).channel())
    assert root.count("bank") == 0


def test_what_a_grant_covers_works(broker, amqp):
    shop, chief = amqp(broker, "shop").channel(), amqp(broker, "chief").channel()
    assert shop.count("bank") == 0
    shop.declare("shop.q", dying_to("", "shop.dead"))
    shop.bind("shop.q", "shop.x", "#")
    shop.bind(name := shop.declare().queue, "amq.topic", "shop.*")
    chief.exchange("shop.y", "fanout")
    chief.call(Exchange.Bind(0, "shop.x", "shop.y"))
    assert chief.publish("a", "", "shop.y") and shop.publish("b", "shop.b", "amq.topic", user_id="shop")
    assert (shop.drain("shop.q"), shop.drain(name)) == (["a"], ["b"])
    with pytest.raises(Closed, match="403"):
        amqp(broker, "shop").channel().get(name)
    shop.call(Queue.Delete(0, name))
    chief.call(Queue.Delete(0, "shop.q"))
    with pytest.raises(Closed, match="406.*user_id"):
        shop.publish("", "shop.a", user_id="guest")


def test_a_wrong_password_is_refused(broker, amqp):
    with pytest.raises(Closed, match="connection 403.*password is the token"):
        amqp(broker, "guest")


def test_a_new_secret_ends_what_it_does_not_cover_and_an_expired_one_the_connection(broker, amqp):
    channel = (client := amqp(broker, "shop")).channel()
    channel.consume("shop.fixed", "c")
    token = jwt.encode({"exp": int(time.time()) + 2, "subscribe": ["other"]}, jwt.Key.from_secret(SECRET))
    client.call(0, Connection.UpdateSecret(token, "renewal"))
    assert channel.wait(Basic.Cancel).consumer_tag == "c"
    with pytest.raises(Closed, match="connection 403.*expired"):
        channel.wait()


def test_a_server_named_queue_that_no_grant_covers_ends_with_its_connection(broker, amqp, connect):
    name = (client := amqp(broker, "shop")).channel().declare(durable=True).queue
    client.close()
    assert connect(broker, token="root").queue(name) is None
