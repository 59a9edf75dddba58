// HanMQ's client for browsers and Node.js. hanmq.d.ts describes the interface.
// Requests made in one tick leave as one frame, and are kept until they are answered.

const SUBSCRIBE = 0, PUBLISH = 1, ACK = 2, NACK = 3, ERROR = 4, UNSUBSCRIBE = 6, COMMAND = 7;
const FRAME_LENGTH = 256 * 1024;
const MOST_UNANSWERED_LENGTH = 64 * 1024 * 1024;
const HANDSHAKE_MS = 5000;
// Sending any of these a second time could remove messages that came in between.
const NOT_REPEATABLE = ["purge", "replay", "delete"];
// JSON.stringify escapes a surrogate only if it has lost its other half.
const HALF_A_CHARACTER = /(?<!\\)(?:\\\\)*\\ud[89a-f]/;

export class HanMQError extends Error {
  name = "HanMQError";

  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

class Message {
  #settle;

  constructor(delivery, settle) {
    this.content = delivery.encoding ? fromBase64(delivery.content) : delivery.content;
    this.routingKey = delivery.extend;
    this.headers = delivery.headers ?? {};
    this.date = delivery.date;
    this.queue = delivery.queue;
    this.id = delivery.id;
    this.attempt = delivery.attempt;
    this.#settle = settle;
  }

  ack() {
    this.#settle?.(this, null);
    this.#settle = null;
  }

  nack({ requeue, delay, error = "" } = {}) {
    this.#settle?.(this, { requeue, delay, error: String(error).slice(0, 1000).replace(/\p{Surrogate}/gu, "?") });
    this.#settle = null;
  }
}

export class HanMQ {
  #urls; #options; #socket; #ticker; #retry; #renewal; #ended;
  #ready = false; #flushing = false; #closing = null;
  #attempts = 0; #turn = 0; #lastRef = 0; #heardAt = 0; #probedAt = 0; #unansweredLength = 0;
  #unanswered = new Map();
  #subscriptions = new Map();
  #acks = new Map();
  #running = new Set();
  #outgoing = [];

  constructor(url = "ws://localhost:9993/", options = {}) {
    this.#urls = [url].flat().map((one) => new URL(String(one).replace(/^http/, "ws")));
    this.#options = { timeout: 30, keepalive: 20, prefetch: 100, WebSocket: globalThis.WebSocket, ...options };
    if (!this.#options.WebSocket) throw new TypeError("There is no WebSocket here. Pass one, such as that of `ws`.");
    const { timeout, keepalive } = this.#options;
    this.#ticker = setInterval(() => this.#tick(), 250 * Math.min(4, timeout, keepalive));
    this.#connect();
  }

  publish(content, routingKey, options) {
    const envelope = { type: PUBLISH, extend: routingKey, content, ...options };
    if (content instanceof ArrayBuffer || ArrayBuffer.isView(content)) {
      Object.assign(envelope, { content: toBase64(content), encoding: "base64" });
    }
    return this.#request(envelope, { pick: routedOf });
  }

  async subscribe(queues, handler, { ack = false, bindings, create } = {}) {
    const names = [queues].flat();
    const before = names.map((name) => this.#subscriptions.get(name));
    const subscription = { handler, fields: { ack, bindings, create }, confirmed: false };
    for (const name of names) this.#subscriptions.set(name, subscription);
    try {
      await this.#request({ type: SUBSCRIBE, extend: names, ...subscription.fields });
      subscription.confirmed = true;
    } catch (error) {
      names.forEach((name, i) => (before[i] ? this.#subscriptions.set(name, before[i]) : this.#subscriptions.delete(name)));
      this.#send({ type: UNSUBSCRIBE, extend: names.filter((name) => !this.#subscriptions.has(name)) });
      throw error;
    }
  }

  async unsubscribe(queues) {
    const names = [queues].flat();
    const leaving = names.map((name) => this.#subscriptions.get(name));
    await this.#request({ type: UNSUBSCRIBE, extend: names });
    // A subscribe may have followed without waiting for this.
    names.forEach((name, i) => this.#subscriptions.get(name) === leaving[i] && this.#subscriptions.delete(name));
  }

  command(name, args = {}) {
    return this.#request({ type: COMMAND, extend: name, content: args }, { once: NOT_REPEATABLE.includes(name) });
  }

  async auth(token) {
    if (!this.#ready) this.#options.token = token;
    await this.command("auth", { token });
    this.#options.token = token;
  }

  close() {
    return (this.#closing ??= this.#finish());
  }

  async #finish() {
    this.#send({ type: SUBSCRIBE, extend: [], prefetch: 0 });
    // A handler may itself be waiting for this, so handlers get no longer than the timeout.
    const deadline = Date.now() + 1000 * this.#options.timeout;
    do await new Promise((resolve) => setTimeout(resolve, 5));
    while (this.#unanswered.size || (this.#running.size && Date.now() < deadline));
    this.#flush();
    const socket = this.#ready && this.#socket;
    this.#end(new HanMQError("closed", "The client is closed."));
    if (socket) await new Promise((resolve) => (socket.onclose = resolve));
  }

  // Requests.

  #request(envelope, { pick, once } = {}) {
    return new Promise((resolve, reject) => {
      if (this.#ended) throw this.#ended;
      envelope.ref = ++this.#lastRef;
      const text = JSON.stringify(envelope);
      if (text.includes("\\ud") && HALF_A_CHARACTER.test(text)) {
        throw new HanMQError("bad_frame", "The text holds half of a surrogate pair, so it is not Unicode.");
      }
      if (this.#unansweredLength > MOST_UNANSWERED_LENGTH) {
        throw new HanMQError("limit_reached", "64 MiB of requests are unanswered. Await some before sending more.");
      }
      this.#unansweredLength += text.length;
      this.#unanswered.set(envelope.ref, { text, resolve, reject, pick, once, sent: this.#ready, madeAt: Date.now() });
      this.#queue(text);
    });
  }

  #answer(ref, error, content) {
    const request = this.#unanswered.get(ref);
    if (!request) return;
    this.#unanswered.delete(ref);
    this.#unansweredLength -= request.text.length;
    if (error) request.reject(error);
    else request.resolve(request.pick ? request.pick(content) : content);
  }

  #send(envelope) {
    this.#queue(JSON.stringify(envelope));
  }

  #queue(text) {
    if (!this.#ready) return;
    if (text) this.#outgoing.push(text);
    if (!this.#flushing) queueMicrotask(() => this.#flush());
    this.#flushing = true;
  }

  #flush() {
    const acks = [...this.#acks].map(([queue, ids]) => JSON.stringify({ type: ACK, extend: queue, content: ids }));
    const texts = acks.concat(this.#outgoing);
    this.#acks.clear();
    this.#outgoing = [];
    this.#flushing = false;
    for (let start = 0, end = 0; this.#ready && start < texts.length; start = end) {
      let length = texts[end++].length;
      while (end < texts.length && (length += texts[end].length) < FRAME_LENGTH) end++;
      this.#socket.send(`[${texts.slice(start, end).join(",")}]`);
    }
  }

  // What arrives.

  #receive(envelope) {
    if (envelope.type === PUBLISH) return this.#deliver(envelope);
    const error = envelope.type === ERROR ? new HanMQError(envelope.extend, envelope.content) : null;
    if (envelope.ref === "auth") return error ? this.#end(error, true) : this.#ready || this.#resume();
    if (typeof envelope.ref === "number") return this.#answer(envelope.ref, error, envelope.content);
    if (!error) return;
    if (error.code === "too_large") {
      // The frame was not read, so the broker cannot say whose it was: it was the longest request's.
      const [ref] = [...this.#unanswered].reduce((a, b) => (b[1].text.length > a[1].text.length ? b : a), [0, { text: "" }]);
      return this.#answer(ref, error);
    }
    if (error.code === "unauthorized" && !this.#options.token) return this.#end(error, true);
    error.queue = envelope.queue ?? envelope.ref?.replace(/^queue:/, "");
    if (error.code !== "slow_consumer") this.#subscriptions.delete(error.queue);
    this.#report(error);
  }

  #deliver(delivery) {
    const subscription = this.#subscriptions.get(delivery.queue);
    if (!subscription || (this.#closing && subscription.fields.ack)) return;
    const message = new Message(delivery, subscription.fields.ack ? this.#settle : null);
    const failed = (error) => {
      message.nack({ error });
      this.#report(error);
    };
    try {
      const result = subscription.handler(message);
      if (!result?.then) return message.ack();
      this.#running.add(message);
      Promise.resolve(result).then(() => message.ack(), failed).finally(() => this.#running.delete(message));
    } catch (error) {
      failed(error);
    }
  }

  #settle = ({ queue, id }, nack) => {
    if (nack) return this.#send({ type: NACK, extend: queue, content: id, ...nack });
    if (!this.#ready) return;
    if (!this.#acks.has(queue)) this.#acks.set(queue, []);
    this.#acks.get(queue).push(id);
    this.#queue();
  };

  #report(error) {
    (this.#options.onError ?? console.error)(error);
  }

  // The connection.

  #connect() {
    const url = new URL(this.#urls[this.#turn++ % this.#urls.length]);
    if (this.#options.name) url.searchParams.set("name", this.#options.name);
    const socket = (this.#socket = new this.#options.WebSocket(url.href));
    this.#heardAt = Date.now();
    socket.onopen = () => (this.#options.token ? this.#authenticate(socket) : this.#resume());
    socket.onerror = socket.onclose = () => this.#lost();
    socket.onmessage = ({ data }) => {
      this.#heardAt = Date.now();
      const parsed = JSON.parse(data);
      for (const envelope of Array.isArray(parsed) ? parsed : [parsed]) this.#receive(envelope);
    };
  }

  async #authenticate(socket) {
    try {
      const source = this.#options.token;
      const token = typeof source === "function" ? await source() : source;
      if (socket !== this.#socket) return;
      socket.send(JSON.stringify({ type: COMMAND, extend: "auth", content: { token }, ref: "auth" }));
      const left = typeof source === "function" && millisecondsLeft(token);
      if (left > 0) this.#renewal = setTimeout(() => this.#authenticate(socket), Math.min(0.6 * left, 2 ** 30));
    } catch (error) {
      this.#report(error);
      if (socket === this.#socket) this.#lost();
    }
  }

  #resume() {
    this.#ready = true;
    this.#attempts = 0;
    this.#send({ type: SUBSCRIBE, extend: [], batch: true, prefetch: this.#closing ? 0 : this.#options.prefetch });
    for (const [name, { fields, confirmed }] of this.#subscriptions) {
      if (confirmed) this.#send({ type: SUBSCRIBE, extend: [name], ...fields, ref: `queue:${name}` });
    }
    for (const request of this.#unanswered.values()) {
      request.sent = true;
      this.#queue(request.text);
    }
    this.#options.onStatus?.("connected");
  }

  #lost() {
    const wasReady = this.#ready;
    this.#dropSocket();
    for (const [ref, { once, sent }] of this.#unanswered) {
      if (once && sent) this.#answer(ref, new HanMQError("unconfirmed", "The connection was lost before the answer came."));
    }
    const backoff = Math.min(2000, 50 * 1.5 ** (this.#attempts++ / this.#urls.length));
    this.#retry = setTimeout(() => this.#connect(), backoff * (0.5 + Math.random() / 2));
    if (wasReady) this.#options.onStatus?.("reconnecting");
  }

  #dropSocket() {
    const socket = this.#socket;
    this.#socket = null;
    this.#ready = false;
    this.#outgoing = [];
    this.#acks.clear();
    clearTimeout(this.#renewal);
    if (!socket) return;
    socket.onopen = socket.onmessage = socket.onclose = socket.onerror = () => {};
    socket.close();
  }

  #tick() {
    const now = Date.now(), { timeout, keepalive } = this.#options;
    for (const [ref, { madeAt }] of this.#unanswered) {
      if (now - madeAt < 1000 * timeout) break;
      const why = this.#ready ? "" : ` Cannot reach a broker at ${this.#urls.map((url) => url.host).join(", ")}.`;
      this.#answer(ref, new HanMQError("unconfirmed", `No answer came within ${timeout} s.${why}`));
    }
    // A page cannot see pings, so it asks for a sign of life with a request that does nothing.
    // Silence counts from the asking, because a hidden page's timers may run a minute apart.
    const asked = this.#probedAt > this.#heardAt;
    if (this.#socket && (this.#ready ? asked && now - this.#probedAt > 2000 * keepalive : now - this.#heardAt > HANDSHAKE_MS)) {
      this.#lost();
    } else if (this.#ready && !asked && now - this.#heardAt > 1000 * keepalive) {
      this.#probedAt = now;
      this.#send({ type: UNSUBSCRIBE, extend: [], ref: 0 });
    }
  }

  #end(error, report = false) {
    if (this.#ended) return;
    this.#ended = error;
    clearInterval(this.#ticker);
    clearTimeout(this.#retry);
    this.#dropSocket();
    for (const ref of this.#unanswered.keys()) this.#answer(ref, error);
    if (report) this.#report(error);
    this.#options.onStatus?.("closed");
  }
}

const routedOf = (result) => result.routed;

function toBase64(data) {
  const bytes = new Uint8Array(data.buffer ?? data, data.byteOffset, data.byteLength);
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) binary += String.fromCharCode.apply(null, bytes.subarray(at, at + 8192));
  return btoa(binary);
}

function fromBase64(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

/** Until a JWT expires; NaN for any other token. */
function millisecondsLeft(token) {
  try {
    return 1000 * JSON.parse(atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"))).exp - Date.now();
  } catch {
    return NaN;
  }
}
