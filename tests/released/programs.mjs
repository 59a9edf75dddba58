// Run by test_clients.py, one program at a time, with the path of the client of release 0.1.0.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createRequire } from "node:module";

const WebSocket = createRequire(import.meta.url)("../../.tools/node/node_modules/ws");
const [path, name] = process.argv.slice(2);
const { HanMQ } = await import(path);
const { HANMQ_URL, HANMQ_TOKEN, JWT } = process.env;
const clients = [];

function open(token = HANMQ_TOKEN) {
  const errors = [];
  const client = new HanMQ(HANMQ_URL, { WebSocket, token, timeout: 20, onError: (error) => errors.push(error) });
  clients.push(client);
  return Object.assign(client, { errors });
}

async function eventually(check) {
  for (const deadline = Date.now() + 20_000; !(await check()); await new Promise((done) => setTimeout(done, 10))) {
    assert(Date.now() < deadline, `never true: ${check}`);
  }
}

const describe = async (client, queue) => (await client.command("queues", { search: queue }))[0];

const programs = {
  async each_listener_gets_the_content_as_sent() {
    const client = open(), heard = [[], []], contents = ["汉🙂", { a: [1.5] }, null, new Uint8Array([0, 255])];
    await client.command("declare", { queue: "news", require_ack: false });
    for (const got of heard) await open().subscribe("news", (message) => got.push(message));
    const routed = await Promise.all(contents.map((content) => client.publish(content, "news", { headers: { h: 1 } })));
    assert.deepEqual(routed, [1, 1, 1, 1]);
    for (const got of heard) {
      await eventually(() => got.length === 4);
      assert.deepEqual(got.map((message) => message.content), contents);
      assert.deepEqual([got[0].queue, got[0].routingKey, got[0].headers, got[0].attempt], ["news", "news", { h: 1 }, 1]);
    }
  },

  async a_handler_acks_or_is_retried_until_its_message_is_dead() {
    const client = open(), attempts = [];
    await client.command("declare", { queue: "jobs", max_attempts: 2 });
    const handler = async ({ content, attempt }) => content || assert.fail(`no good ${attempts.push(attempt)}`);
    await client.subscribe("jobs", handler, { ack: true });
    await Promise.all([1, 0, 1].map((content) => client.publish(content, "jobs")));
    const peek = () => client.command("peek", { queue: "dead-letter", from: "jobs" });
    await eventually(async () => (await peek()).length);
    assert.match((await peek())[0].headers["x-error"], /no good 2/);
    assert.deepEqual([attempts, (await describe(client, "jobs")).totals.acked], [[1, 2], 2]);
  },

  async ttl_expires_and_delay_holds_back() {
    const client = open(), got = [];
    await client.command("declare", { queue: "timed" });
    await client.publish("stale", "timed", { ttl: 0.05 });
    await client.publish("much later", "timed", { delay: 3600 });
    await eventually(async () => (await describe(client, "timed")).ready === 0);
    await client.publish("soon", "timed", { delay: 0.1 });
    await client.subscribe("timed", (message) => got.push(message.content), { ack: true });
    await eventually(() => got.length);
    assert.deepEqual([got, (await describe(client, "timed")).delayed], [["soon"], 1]);
  },

  async subscriptions_end() {
    const client = open();
    await client.subscribe(["left", "doomed"], () => {}, { ack: true });
    await client.unsubscribe("left");
    assert.equal((await describe(client, "left")).subscribers, 0);
    await client.command("delete", { queue: "doomed" });
    await eventually(() => client.errors.length);
    assert.deepEqual(client.errors.map((error) => [error.code, error.queue]), [["queue_deleted", "doomed"]]);
  },

  async tokens_grant_what_they_did() {
    const producer = open(async () => JWT), consumer = open("orders"), got = [];
    await consumer.subscribe("orders.all", (message) => got.push(message), { ack: true, bindings: ["orders.#"] });
    assert.equal(await producer.publish("order", "orders.new"), 1);
    await eventually(() => got.length);
    await assert.rejects(producer.publish(1, "payroll"), { code: "forbidden" });
    await assert.rejects(open("wrong").publish(1, "orders.new"), { code: "unauthorized" });
    await producer.auth(HANMQ_TOKEN);
    assert.equal(await producer.publish(1, "payroll"), 0);
  },

  async it_carries_on_across_a_restart_and_a_crash() {
    const client = open(), got = new Set();
    await client.subscribe("jobs", (message) => got.add(message.content), { ack: true });
    for (const fault of ["restart", "crash"]) {
      got.clear();
      const contents = Array.from({ length: 2000 }, (_, number) => `${fault} ${number}`);
      const sent = Promise.all(contents.map((content) => client.publish(content, "jobs")));
      console.log(fault);
      await Promise.all([sent, once(process.stdin, "data")]);
      await client.publish(`after the ${fault}`, "jobs");
      await eventually(() => [...contents, `after the ${fault}`].every((content) => got.has(content)));
    }
    process.stdin.destroy();
  },
};

await programs[name]();
await Promise.all(clients.map((client) => client.close()));
console.log("done");
