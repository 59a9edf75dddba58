// Run by test_javascript.py, which gives the addresses.
import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { createRequire } from "node:module";
import { connect, createServer } from "node:net";
import { test } from "node:test";

import { HanMQ } from "../../client/js/hanmq.js";
import { cases, eventually, run } from "./client.cases.mjs";

const PackagedWebSocket = createRequire(import.meta.url)("../../.tools/node/node_modules/ws");
const { OPEN_URL, GUARDED_URL, DEAD_URL, SECRET } = process.env;

function open(t, url = OPEN_URL, options = {}) {
  const errors = [];
  const client = new HanMQ(url, { timeout: 20, onError: (error) => errors.push(error), ...options });
  t.after(() => client.close());
  return Object.assign(client, { errors });
}

async function proxy(t) {
  const sockets = [];
  const server = createServer((near) => {
    const far = connect(new URL(OPEN_URL).port, "127.0.0.1");
    near.pipe(far).pipe(near);
    for (const socket of [near, far]) sockets.push(socket.on("error", () => {}));
  });
  await new Promise((done) => server.listen(0, "127.0.0.1", done));
  const cut = () => sockets.splice(0).forEach((socket) => socket.destroy());
  const deafen = () => sockets.forEach((socket, at) => at % 2 && socket.unpipe());
  server.unref();
  return { url: `ws://127.0.0.1:${server.address().port}`, cut, deafen, silence: () => sockets.forEach((socket) => socket.unpipe().unref()) };
}

function jwt(seconds, claims) {
  const parts = [{ alg: "HS256" }, { exp: Math.ceil(Date.now() / 1000) + seconds, publish: ["k"], ...claims }];
  const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${createHmac("sha256", SECRET).update(signed).digest("base64url")}`;
}

for (const name of Object.keys(cases)) test(name, () => run(name, { OPEN_URL, GUARDED_URL }, WebSocket));

test("the class of the package ws serves too", async (t) => {
  const client = open(t, OPEN_URL, { WebSocket: PackagedWebSocket }), received = [];
  await client.subscribe("packaged", (message) => void received.push(message.content), { ack: true });
  await client.publish("hello", "packaged");
  await eventually(() => received.length);
  await client.close();
  assert.deepEqual([received, client.errors], [["hello"], []]);
});

test("content keeps its type", async (t) => {
  const client = open(t), got = [], contents = ["汉🙂", { a: [1] }, null, new Uint8Array([9, 0, 255]).subarray(1)];
  await client.subscribe("types", (message) => got.push(message));
  assert.deepEqual(await Promise.all(contents.map((c) => client.publish(c, "types", { headers: { h: 1 } }))), [1, 1, 1, 1]);
  await eventually(() => got.length === 4);
  assert.deepEqual(got.map((message) => message.content), contents);
  assert.deepEqual([got[0].routingKey, got[0].headers, got[0].attempt], ["types", { h: 1 }, 1]);
});

test("a handler that returns acks, and one that throws nacks", async (t) => {
  const client = open(t);
  await client.command("declare", { queue: "jobs", max_attempts: 1 });
  await client.subscribe("jobs", async ({ content }) => assert(content, "no good"), { ack: true });
  await Promise.all([1, 0, 1].map((content) => client.publish(content, "jobs")));
  const peek = () => client.command("peek", { queue: "dead-letter", from: "jobs" });
  await eventually(async () => (await peek()).length);
  assert.match((await peek())[0].headers["x-error"], /no good/);
  assert.equal((await client.command("queues", { search: "jobs" }))[0].totals.acked, 2);
});

test("a bad message fails alone", async (t) => {
  const client = open(t);
  await client.subscribe("bad", () => {});
  const sent = [["a"], ["\ud83d"], ["b", { tll: 1 }], ["x".repeat(2e6)], ["\\ud83d"]];
  const results = await Promise.allSettled(sent.map(([content, options]) => client.publish(content, "bad", options)));
  assert.deepEqual(results.map((r) => r.value ?? r.reason.code), [1, "bad_frame", "bad_frame", "too_large", 1]);
});

for (const fault of ["cut", "silence"]) {
  test(`after a ${fault} it reconnects, subscribes again and resends`, async (t) => {
    const link = await proxy(t), got = new Set();
    const client = open(t, [DEAD_URL, link.url], { keepalive: 0.2 });
    await client.subscribe(fault, (message) => got.add(message.content), { ack: true });
    link[fault]();
    await Promise.all([...Array(5000).keys()].map((number) => client.publish(number, fault)));
    await eventually(() => got.size === 5000);
    await client.close();
    link.cut();
  });
}

test("subscribing straight after unsubscribing works", async (t) => {
  const client = open(t), got = [];
  await client.subscribe("again", () => {});
  await Promise.all([client.unsubscribe("again"), client.subscribe("again", (message) => got.push(message))]);
  await client.publish(1, "again");
  await eventually(() => got.length);
});

test("a deleted queue is reported", async (t) => {
  const client = open(t);
  await client.subscribe("doomed", () => {});
  await client.command("delete", { queue: "doomed" });
  assert.deepEqual(client.errors.map((error) => [error.code, error.queue]), [["queue_deleted", "doomed"]]);
});

test("with no broker a call fails within its timeout", async (t) => {
  await assert.rejects(open(t, DEAD_URL, { timeout: 0.2 }).publish(1, "k"), { code: "unconfirmed" });
});

test("a wrong token fails every call, and a JWT is renewed before it expires", async (t) => {
  await assert.rejects(open(t, GUARDED_URL, { token: "wrong" }).publish(1, "k"), { code: "unauthorized" });
  await open(t, GUARDED_URL).auth("admin");
  let made = 0;
  const statuses = [];
  const token = () => jwt(5, { n: made++ });
  const client = open(t, GUARDED_URL, { token, onStatus: (status) => statuses.push(status) });
  await eventually(() => made > 2);
  assert.equal(await client.publish(1, "k"), 0);
  assert.deepEqual(statuses, ["connected"]);
});

test("a renewal that is refused is tried again on the same connection", async (t) => {
  let made = 0;
  const statuses = [], token = () => [jwt(8), "wrong"][made++] ?? jwt(600);
  const client = open(t, GUARDED_URL, { token, onStatus: (status) => statuses.push(status) });
  await eventually(() => made > 2);
  assert.equal(await client.publish(1, "k"), 0);
  assert.deepEqual([statuses, client.errors.map((error) => error.code)], [["connected"], ["unauthorized"]]);
});

test("a Buffer is bytes as the content, and refused inside it", async (t) => {
  const client = open(t);
  await client.subscribe("buffers", () => {});
  assert.equal(await client.publish(Buffer.from("a"), "buffers"), 1);
  await assert.rejects(client.publish({ file: Buffer.from("a") }, "buffers"), /content.file.*Buffer/);
});

test("a call that times out names what refused the handshake, if the WebSocket tells", async (t) => {
  const publish = (options) => open(t, `${OPEN_URL}nowhere`, { timeout: 3, ...options }).publish(1, "k");
  await Promise.all([
    assert.rejects(publish({ WebSocket: PackagedWebSocket }), /: 404\b/),
    assert.rejects(publish({}), /Cannot reach a broker at/),
  ]);
});

test("close ends within the timeout though the broker has gone silent", async (t) => {
  const link = await proxy(t), sockets = [];
  class Watched extends WebSocket {
    constructor(url) {
      sockets.push(super(url));
    }
  }
  const client = open(t, link.url, { timeout: 3, WebSocket: Watched });
  await client.command("overview");
  link.silence();
  await client.close();
  assert.equal(sockets[0].readyState, WebSocket.CLOSING);
  link.cut();
});

test("what is sent again after a lost confirm is stored once", async (t) => {
  const way = await proxy(t), client = open(t, way.url), admin = open(t);
  await client.command("declare", { queue: "resent-unconfirmed" });
  const depth = async () => (await admin.command("queues", { search: "resent-unconfirmed" }))[0].ready;
  way.deafen();
  const sent = Promise.all(Array.from({ length: 300 }, (_, number) => client.publish(number, "resent-unconfirmed")));
  await eventually(async () => (await depth()) === 300);
  way.cut();
  assert.deepEqual([new Set(await sent), await depth()], [new Set([1]), 300]);
});
