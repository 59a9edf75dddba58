// Cases that run in Node.js, from client.test.mjs, and in browsers, from test_javascript.py and test_firefox.py.
import * as hanmq from "../../client/js/hanmq.js";

const show = (value) => JSON.stringify(value, (_, part) => (typeof part === "bigint" ? `${part}n` : part));

function same(got, wanted) {
  if (show(got) !== show(wanted)) throw new Error(`${show(got)} is not ${show(wanted)}`);
}

async function refused(call, words) {
  const error = await (async () => call())().then(() => null, (error) => error);
  if (!error?.message.includes(words)) throw new Error(`${call} gave ${error}, and nothing of "${words}"`);
}

export async function eventually(check) {
  for (const deadline = Date.now() + 20_000; !(await check()); await new Promise((done) => setTimeout(done, 10))) {
    if (Date.now() > deadline) throw new Error(`never true: ${check}`);
  }
}

function gate() {
  let open;
  return Object.assign(new Promise((resolve) => (open = resolve)), { open });
}

async function state(client, queue) {
  const { ready, unacked, delayed, subscribers, totals } = (await client.command("queues", { search: queue })).find(({ name }) => name === queue);
  return { ready, unacked, delayed, subscribers, ...totals };
}

export async function run(name, { OPEN_URL, GUARDED_URL }, WebSocket) {
  const clients = [];
  function open(options = {}, url = OPEN_URL) {
    const errors = [], client = new hanmq.HanMQ(url, { WebSocket, timeout: 40, onError: (error) => errors.push(error), ...options });
    clients.push(client);
    return Object.assign(client, { errors });
  }
  try {
    await cases[name]({ open, GUARDED_URL, WebSocket, queue: name.replace(/\W+/g, "-") });
    return "passed";
  } finally {
    await Promise.all(clients.map((client) => client.close()));
  }
}

/** A handler that holds its first job until `finish` is opened. */
async function startJob(client, queue, options = { ack: true }) {
  const got = [], finish = gate();
  await client.subscribe(queue, (message) => got.push(message.content) && finish, options);
  await client.publish("first", queue);
  await eventually(() => got.length);
  return { got, finish };
}

async function leaveFromHandler(open, queue, leave) {
  const client = open(), admin = open();
  let runs = 0;
  const deep = async (levels) => await (levels ? deep(levels - 1) : admin.command("overview").then(() => leave(client)));
  await client.subscribe(queue, async () => (await deep(20), runs++), { ack: true });
  await admin.publish(1, queue);
  await eventually(async () => runs && !(await state(admin, queue)).subscribers);
  const { acked, ready } = await state(admin, queue);
  same([runs, acked, ready, client.errors], [1, 1, 0, []]);
}

async function settleAtOnce(open, queue, settle, total) {
  // Their ids come to more than the broker's max_arguments.
  const count = 400_000, client = open({ prefetch: count }), held = [], finish = gate();
  await client.command("declare", { queue, durable: false });
  await client.subscribe(queue, (message) => held.push(message) && finish, { ack: true });
  for (let sent = 0; sent < count; sent += 20_000) await Promise.all(Array.from({ length: 20_000 }, () => client.publish(0, queue)));
  await eventually(() => held.length === count);
  held.forEach(settle);
  finish.open();
  same([(await state(client, queue))[total], client.errors], [count, []]);
  await client.command("delete", { queue });
}

export const cases = {
  async "jobs have ids, groups and times, and can be cancelled and deferred"({ open, queue }) {
    const client = open(), got = [], at = new Date(Date.now() + 86_400_000);
    await client.subscribe(queue, (message) => got.push(message) === 1 && message.defer(0.01), { ack: true });
    const remind = () => client.publish("remind", queue, { dedupId: "x", at, details: true });
    same([await remind(), await remind()], [{ routed: 1, duplicate: false }, { routed: 1, duplicate: true }]);
    same([await client.cancel("x", queue), await client.cancel("x", queue)], [1, 0]);
    await Promise.all([1, 2].map((content) => client.publish(content, queue, { group: "g", dedupId: `n${content}` })));
    await eventually(() => got.length === 3);
    same(got.map(({ content, attempt, group, dedupId }) => [content, attempt, group, dedupId]), [[1, 1, "g", "n1"], [1, 1, "g", "n1"], [2, 1, "g", "n2"]]);
    await refused(() => client.publish(1, queue, { group: 7 }), "`group` is text");
  },

  async "a request is answered by its reply"({ open, queue }) {
    const caller = open();
    await open({ onError() {} }).onRequest(queue, async ({ content }) => (content === "throw" ? Promise.reject(new Error("no good")) : content));
    same(await Promise.all([[1, 2], "text", new Uint8Array([255])].map((content) => caller.request(content, queue))), [[1, 2], "text", new Uint8Array([255])]);
    await refused(() => caller.request("throw", queue), "no good");
    await refused(() => caller.request(1, `${queue}.nowhere`), "No queue is bound");
    await caller.command("pause", { queue });
    await refused(() => caller.request(1, queue, { timeout: 0.05 }), "No reply came");
  },

  async "a stream's async handler runs once at a time, and deliveries pause for it"({ open, queue }) {
    const client = open(), got = [], finish = gate(), count = 40_000;
    await client.command("declare", { queue, retain: 60 });
    await Promise.all(Array.from({ length: count }, (_, number) => client.publish([number, "x".repeat(1000)], queue)));
    await client.subscribe(queue, async ({ content }) => (content[0] || (await finish), got.push(content[0])), { after: 0 });
    let sent, before;
    await eventually(async () => ([before, sent] = [sent, (await state(client, queue)).delivered]) && sent > 2000 && sent === before);
    same([got, sent < count], [[], true]);
    finish.open();
    await eventually(() => got.length === count);
    same(got.every((number, at) => number === at), true);
  },

  async "a stream has many subscriptions, history, and positions to remember"({ open, queue }) {
    const kept = new Map(), storage = { getItem: (name) => kept.get(name) ?? null, setItem: (name, value) => kept.set(name, value) };
    const client = open({ storage }), [a, b] = [`${queue}.a`, `${queue}.b`], got = [], finish = gate();
    await client.command("declare", { queue, bindings: [`${queue}.*`], retain: 60 });
    await Promise.all([1, 2, new Uint8Array([3])].map((content) => client.publish(content, a)));
    same((await client.history(queue, { keys: a, limit: 2 })).map(({ content }) => content), [2, new Uint8Array([3])]);
    const first = await client.subscribe(queue, ({ content }) => got.push(content), { keys: [a], since: new Date(0) });
    await client.subscribe(queue, ({ content }) => got.push(content) && content === "slow" && finish, { keys: [b], remember: true });
    await refused(() => client.subscribe(queue, () => {}, { ack: true }), "source");
    await refused(() => client.subscribe([queue, "other"], () => {}, { last: 1 }), "each apart");
    await eventually(() => got.length === 3);
    await first.unsubscribe();
    for (const [content, key] of [["left", a], ["quick", b], ["slow", b]]) await client.publish(content, key);
    await eventually(() => got.length === 5);
    same(got.slice(3), ["quick", "slow"]);
    const again = [];
    await open({ storage }).subscribe(queue, ({ content }) => again.push(content), { keys: [b], last: 9, remember: true });
    await eventually(() => again.length);
    same(again, ["slow"]);
    finish.open();
    await client.unsubscribe(queue);
    same([(await state(client, queue)).subscribers, client.errors], [1, []]);
  },

  async "a token is trimmed"({ open, GUARDED_URL }) {
    for (const token of ["admin\n", async () => " admin\r\n"]) same(await open({ token }, GUARDED_URL).publish(1, "k"), 0);
    await open({}, GUARDED_URL).auth("admin\n");
  },

  async "a token function is asked again after a refusal"({ open, GUARDED_URL }) {
    const tokens = ["wrong", undefined, "admin"], client = open({ token: () => tokens.shift() }, GUARDED_URL);
    same(await client.publish(1, "k"), 0);
    same(client.errors.map((error) => error.code), ["unauthorized", "bad_frame"]);
    await refused(() => open({ token: () => "wrong", timeout: 2 }, GUARDED_URL).publish(1, "k"), "not one that this broker knows");
  },

  async "what JSON cannot hold is refused by name"({ open, queue }) {
    const client = open(), circle = {};
    circle.again = circle;
    class Hidden {
      #cents = 5;
    }
    await client.command("declare", { queue });
    for (const [value, words] of [
      [NaN, "NaN"], [-Infinity, "-Infinity"], [undefined, "undefined"], [() => 1, "Function"], [Symbol(), "Symbol"],
      [new Blob(["a"]), "Blob"], [new Map([[1, 2]]), "Map"], [new Set([1]), "Set"], [new Date(NaN), "invalid date"],
      [new Error("a"), "Error"], [/a/, "RegExp"], [Promise.resolve(), "Promise"], [new Number(NaN), "Number"],
      [[new Uint8Array(1)], "Uint8Array"], [[new ArrayBuffer(1)], "ArrayBuffer"], [new Array(1), "undefined"],
      [{ toJSON: () => NaN }, "NaN"], [new Hidden(), "Hidden"], [circle, "circular"], [{ "\ud83d": 1 }, "surrogate"],
    ]) {
      await refused(() => client.publish(value, queue), words);
      await refused(() => client.publish({ a: [value] }, queue), words);
      await refused(() => client.publish(1, queue, { headers: { a: [value] } }), words);
    }
    await refused(() => client.publish({ a: {}, b: [[], [1], { c: NaN }] }, queue), "`content.b[2].c` is NaN");
    await refused(() => client.publish(1, queue, { delay: NaN }), "`delay` is NaN");
    await refused(() => client.command("purge", { queue, limit: NaN }), "limit` is NaN");
    await refused(() => client.subscribe(queue, () => {}, { bindings: [{ exchange: "e", headers: { a: NaN } }] }), "headers.a` is NaN");
    same((await state(client, queue)).ready, 0);
  },

  async "what JSON can hold is sent as JSON.stringify would"({ open, queue }) {
    class Order {
      id = 7;
    }
    const client = open(), got = [], bare = Object.assign(Object.create(null), { 'a"\\\n': "\0🙂\\ud83d" });
    const content = [new Date(0), new URL("http://a/"), new Order(), bare, {}, [], JSON.parse('{"__proto__":1e-7}'), false, null];
    await client.subscribe(queue, (message) => got.push(message.content), { bindings: undefined });
    await client.publish([...content, { absent: undefined, n: 1 }], queue, { ttl: undefined });
    await eventually(() => got.length);
    same(got, [[...content, { n: 1 }]]);
  },

  async "big integers keep their digits"({ open, queue }) {
    const client = open(), got = [], id = 1724442618569203714n, edge = 2n ** 53n;
    const contents = [id, { id, 'a"1': ['\\"12345678901234567890\\', -edge, edge + 1n, 2 ** 53 - 1, 0.1, 2 ** 60, 1e21] }, 10n ** 400n];
    await client.command("declare", { queue });
    await Promise.all(contents.map((content) => client.publish(content, queue, { headers: { id } })));
    same((await client.command("peek", { queue })).map(({ content }) => content), contents);
    await client.subscribe(queue, (message) => got.push([message.content, message.headers.id]), { ack: true });
    await eventually(() => got.length === 3);
    same(got, contents.map((content) => [content, id]));
  },

  async "other numbers can keep their digits"({ open, queue }) {
    const client = open(), { Digits } = hanmq;
    await client.command("declare", { queue });
    await client.publish([new Digits("19.90"), new Digits("1e400"), -0], queue);
    same((await client.command("peek", { queue }, { readNumber: String }))[0].content, ["19.90", "1e400", "-0"]);
    same(hanmq.stringifyJSON((await client.command("peek", { queue }))[0].content), "[19.9,1e400,-0]");
    await refused(() => new Digits('1,"ref":2'), "JSON number");
  },

  async "options cannot replace the fields of the envelope"({ open, queue }) {
    const client = open();
    for (const name of ["type", "ref", "extend", "content"]) await refused(() => client.publish(1, queue, { [name]: 6 }), `\`${name}\` is not an option`);
  },

  async "a bad option raises in the caller"({ open, queue }) {
    const client = open(), held = [], finish = gate();
    await client.subscribe(queue, (message) => held.push(message) && finish, { ack: true });
    await client.publish(1, queue);
    await eventually(() => held.length);
    try {
      for (const delay of ["5", NaN, -1, 1e12, new Date()]) await refused(() => held[0].nack({ delay }), "`delay`");
      await refused(() => held[0].nack({ requeue: 0 }), "`requeue`");
      await refused(() => held[0].nack({ dealy: 1 }), "`dealy`");
      await refused(() => held[0].nack(false), "plain object");
      held[0].nack({ delay: 600, error: Object.create(null) });
    } finally {
      finish.open();
    }
    same([(await state(client, queue)).delayed, client.errors], [1, []]);
    await refused(() => client.subscribe(queue, () => {}, { akc: true }), "`akc`");
    await refused(() => client.subscribe(queue, { ack: true }), "handler");
    await refused(() => open({ prefetch: 1.5 }), "`prefetch`");
    await refused(() => open({ timeout: NaN }), "`timeout`");
  },

  async "very many acks in one tick all count"({ open, queue }) {
    await settleAtOnce(open, queue, (message) => message.ack(), "acked");
  },

  async "very many nacks in one tick all count"({ open, queue }) {
    await settleAtOnce(open, queue, (message) => message.nack({ delay: 600 }), "failed");
  },

  async "unsubscribe waits for a running job and starts no other"({ open, queue }) {
    const client = open(), { got, finish } = await startJob(client, queue);
    const left = client.unsubscribe(queue).then(() => got.push("left"));
    try {
      await client.publish("second", queue);
      await eventually(async () => (await state(client, queue)).unacked === 2);
      got.push("finishing");
    } finally {
      finish.open();
    }
    await left;
    const { acked, ready, failed, subscribers } = await state(client, queue);
    same([got, acked, ready, failed, subscribers], [["first", "finishing", "left"], 1, 1, 0, 0]);
  },

  async "unsubscribe waits for a listener, even when another queue's handler calls it"({ open, queue }) {
    const client = open(), { got, finish } = await startJob(client, queue, {});
    await client.subscribe(`${queue}-stop`, async () => (await client.unsubscribe(queue), got.push("left")));
    await client.publish(1, `${queue}-stop`);
    await eventually(async () => !(await state(client, queue)).subscribers);
    // The broker's delay outlasts the moment after which a queue's own handler is let go.
    await client.subscribe(`${queue}-later`, () => (got.push("finishing"), finish.open()));
    await client.publish(1, `${queue}-later`, { delay: 0.5 });
    await eventually(() => got.length === 3);
    same(got, ["first", "finishing", "left"]);
  },

  async "unsubscribe waits no longer than the timeout"({ open, queue }) {
    const client = open({ timeout: 4 }), { finish } = await startJob(client, queue);
    await client.unsubscribe(queue);
    same((await state(client, queue)).ready, 1);
    finish.open();
  },

  async "subscribing again while a job runs loses and repeats nothing"({ open, queue }) {
    const client = open(), { got, finish } = await startJob(client, queue), left = client.unsubscribe(queue);
    await client.publish("second", queue);
    await eventually(async () => (await state(client, queue)).unacked === 2).catch((error) => (finish.open(), Promise.reject(error)));
    await client.subscribe(queue, (message) => got.push(message.content), { ack: true });
    finish.open();
    await left;
    await client.publish("third", queue);
    await eventually(async () => (await state(client, queue)).acked === 3);
    same(got, ["first", "second", "third"]);
  },

  async "a handler can await unsubscribe"({ open, queue }) {
    await leaveFromHandler(open, queue, (client) => client.unsubscribe(queue));
  },

  async "a handler can await close"({ open, queue }) {
    await leaveFromHandler(open, queue, (client) => client.close());
  },

  async "close is clean"({ open, queue, WebSocket }) {
    const codes = [];
    class Watched extends WebSocket {
      constructor(url) {
        super(url).addEventListener("close", ({ code }) => codes.push(code));
      }
    }
    const client = open({ timeout: 4, WebSocket: Watched }), { finish } = await startJob(client, queue);
    await client.close();
    finish.open();
    const { ready, failed } = await state(open(), queue);
    same([codes, ready, failed], [[1000], 1, 0]);
  },

  async "a binding that was not asked for is named, with the way to remove it"({ open, queue }) {
    const warnings = [], client = open({ onWarning: (text) => warnings.push(text) });
    const subscribe = (binding) => client.subscribe(queue, () => {}, { ack: true, bindings: [binding] });
    await subscribe("old.#");
    await subscribe("new.#");
    const mend = `client.command("unbind", {"queue":"${queue}","bindings":["old.#"]})`;
    same(warnings.map((text) => text.includes(mend)), [true]);
    await client.command("unbind", { queue, bindings: ["old.#"] });
    await subscribe("new.#");
    same(warnings.length, 1);
  },
};
