// HanMQ's client for browsers and Node.js. hanmq.d.ts describes the interface.
// Requests made in one tick leave as one frame, and are kept until they are answered.

const SUBSCRIBE = 0, PUBLISH = 1, ACK = 2, NACK = 3, ERROR = 4, UNSUBSCRIBE = 6, COMMAND = 7, REPLY = 8;
const PUBLISH_TO = `"type":${PUBLISH},"extend":`;
const FRAME_LENGTH = 64 * 1024; // longer strings cost the garbage collector much more
const MOST_IDS = 10_000; // in one ack, to stay well under the broker's max_arguments
const MOST_WAITING = 2000;
const MOST_UNANSWERED_LENGTH = 64 * 1024 * 1024;
const HANDSHAKE_MS = 5000, RENEW_AGAIN_MS = 1000, LET_GO_MS = 250;
const REQUEST_TTL = 30, ANSWER_SECONDS = 2; // the broker is given a little longer to say that time is up
const HOLES_AT_ONCE = 256;
const LONGEST_DELAY = 100 * 365 * 86400;
// Sending any of these a second time could remove messages that came in between.
const NOT_REPEATABLE = ["purge", "replay", "delete", "move", "cancel"];
// What a request does in an outage: it is sent again until the timeout, or not at all, or for as long as it takes.
const REPEATABLE = 0, ONCE = 1, PATIENT = 2;
const NOT_OPTIONS = ["type", "typ", "ref", "extend", "content", "request"];
const READING = ["keys", "after", "since", "last", "remember"];
const SUBSCRIBE_OPTIONS = ["ack", "bindings", "create", "source", "onGap", ...READING];
let clientCount = 0;

export class HanMQError extends Error {
  name = "HanMQError";

  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

const badInput = (reason) => new HanMQError("bad_frame", reason);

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
    this.user = delivery.user;
    this.dedupId = delivery.dedup_id;
    this.group = delivery.group;
    this.replyTo = delivery.reply_to;
    this.#settle = settle;
  }

  ack() {
    this.#settle?.(this, null);
    this.#settle = null;
  }

  nack(options = {}) {
    // The broker's refusal of a nack would reach no caller.
    const { requeue, delay, error = "" } = given(options, ["requeue", "delay", "error"]);
    if (requeue !== undefined && typeof requeue !== "boolean") throw badInput("`requeue` must be true or false.");
    if (delay != null) checkedDelay(delay);
    this.#settle?.(this, given({ requeue, delay, error: errorText(error) }));
    this.#settle = null;
  }

  defer(delay) {
    checkedDelay(delay);
    this.#settle?.(this, { delay, failed: false });
    this.#settle = null;
  }

  reply(content = null) {
    if (this.replyTo) this.#settle?.(this, null, `"type":${REPLY},"extend":"${this.replyTo}","content":${bodyOf(content)}`);
    else this.ack();
    this.#settle = null;
  }
}

/** What is asked of one queue, and for a listener, how far it has come. */
class Subscription {
  confirmed = false;
  position; // a listener has been sent all up to this id
  running = new Set();
  waiting = []; // of a stream, what has come while a handler runs
  isStream = false;
  #storage; #item;

  constructor(queue, fields, onGap) {
    Object.assign(this, { queue, fields, onGap });
  }

  /** Go on from where the page was before it was loaded again. */
  remember(storage) {
    if (!storage) throw badInput("`remember` needs `sessionStorage`, or a `storage` among the client's options.");
    this.#storage = storage;
    this.#item = `hanmq ${JSON.stringify([this.queue, ...[this.fields.keys ?? []].flat().sort()])}`;
    const kept = storage.getItem(this.#item);
    if (/^\d{1,16}$/.test(kept)) this.position = Number(kept);
  }

  get envelope() {
    const envelope = { type: SUBSCRIBE, extend: [this.queue], ...this.fields };
    if (this.position === undefined || this.fields.source !== undefined) return envelope;
    if (this.isStream) envelope.keys ??= ["#"]; // so that if it is lost, no queue is made in its place
    return { ...envelope, after: this.position, since: null, last: null, resume: true };
  }

  /** Up to here every handler has finished. */
  get handled() {
    const [oldest = this.waiting.find((one) => one.id)] = this.running;
    return oldest ? Math.min(oldest.id - 1, this.position) : this.position;
  }

  moveTo(position) {
    this.position = position;
    this.save();
  }

  save() {
    if (this.#storage && this.position !== undefined) this.#storage.setItem(this.#item, `${this.handled}`);
  }
}

/** The requests that wait for an answer, by their refs, which count up. A Map would cost a third of a publish. */
class Unanswered {
  #requests = []; #firstRef = 1; #answered = 0;
  size = 0;
  length = 0;

  add(request) {
    request.ref = this.#firstRef + this.#requests.push(request) - 1;
    this.size++;
    this.length += request.fields.length;
  }

  take(ref) {
    const requests = this.#requests, request = requests[ref - this.#firstRef];
    if (!request) return;
    requests[ref - this.#firstRef] = null;
    this.size--;
    this.length -= request.fields.length;
    while (requests[this.#answered] === null) this.#answered++;
    if (2 * this.#answered >= requests.length) {
      this.#requests = requests.slice(this.#answered);
      this.#firstRef += this.#answered;
      this.#answered = 0;
    }
    return request;
  }

  get lowest() {
    return this.#firstRef + this.#answered;
  }

  all() {
    return this.#requests.filter(Boolean);
  }
}

export class HanMQ {
  #urls; #options; #socket; #ticker; #retry; #renewal; #ended; #obstacle;
  #mark = `HanMQ ${++clientCount} handling `;
  #ready = false; #warnedOfWait = false; #flushing = false; #closing = null;
  #attempts = 0; #turn = 0; #heardAt = 0; #probedAt = 0; #tickAt = 0;
  #unanswered = new Unanswered();
  #subscriptions = new Map(); // by label, or by queue if there is none
  #labels = 0; #holes = 0;
  #producer = Array.from(globalThis.crypto?.getRandomValues(new Uint32Array(4)) ?? [0, 0, 0, 0].map(() => Math.random()), (n) => n.toString(36)).join("");
  #crowded = new Set();
  #parked = new Map(); // what each queue that is being left has delivered meanwhile
  #acks = new Map();
  #running = new Map(); // each message whose handler is under way, with its subscription
  #outgoing = [];

  constructor(url = "ws://localhost:9993/", options = {}) {
    this.#urls = [url].flat().map((one) => new URL(String(one).replace(/^http/, "ws")));
    this.#options = { timeout: 30, keepalive: 20, prefetch: 100, WebSocket: globalThis.WebSocket, ...given(options ?? {}) };
    const { timeout, keepalive, prefetch } = this.#options;
    if (!(timeout > 0 && keepalive > 0)) throw new TypeError("`timeout` and `keepalive` must be seconds, above 0.");
    if (!(Number.isInteger(prefetch) && prefetch >= 0 && prefetch <= 2 ** 31)) {
      throw new TypeError("`prefetch` must be a whole number, from 0 to 2 ** 31.");
    }
    this.#ticker = setInterval(() => this.#tick(), 250 * Math.min(4, timeout, keepalive));
    this.#connect();
  }

  publish(content, routingKey, options) {
    try {
      const key = stringifyJSON(routingKey, "routingKey"), rest = options == null ? "" : publishOptions(options);
      return this.#request(`${PUBLISH_TO}${key}${rest},"content":${bodyOf(content)}`, options?.details ? detailsOf : routedOf);
    } catch (error) {
      return Promise.reject(error);
    }
  }

  async request(content, routingKey, options = {}) {
    const { timeout = REQUEST_TTL, ...rest } = given(options, ["timeout", "headers", "exchange", "group"]);
    const fields = `${PUBLISH_TO}${stringifyJSON(routingKey, "routingKey")}${publishOptions({ ...rest, ttl: timeout })},"request":true`;
    const pick = (reply, _, encoding) => (encoding ? fromBase64(reply) : reply);
    return this.#request(`${fields},"content":${bodyOf(content)}`, pick, ONCE, timeout + ANSWER_SECONDS);
  }

  async cancel(dedupId, routingKey, options = {}) {
    return this.command("cancel", { dedup_id: dedupId, key: routingKey, ...given(options, ["exchange", "headers"]) });
  }

  onRequest(queues, handler, options = {}) {
    const reply = typeof handler === "function" && (async (message) => message.reply(await handler(message)));
    return this.subscribe(queues, reply, { ...options, ack: true });
  }

  async subscribe(queues, handler, options = {}) {
    if (typeof handler !== "function") throw badInput("The handler must be a function.");
    const { onGap, remember, ...fields } = { ack: false, ...given(options, SUBSCRIBE_OPTIONS) };
    const reads = READING.some((name) => options[name] != null && options[name] !== false), all = [queues].flat();
    if (reads && all.length !== 1) throw badInput(`${READING.join(", ")} are for one queue. Subscribe to each apart.`);
    const labelled = reads && !fields.ack && fields.source === undefined;
    if (remember && !labelled) throw badInput("`remember` is for a listener. The broker keeps the place of a queue with acks.");
    if (labelled) Object.assign(fields, { subscription: `~${++this.#labels}`, progress: true });
    const names = labelled ? [fields.subscription] : all, made = all.map((queue) => new Subscription(queue, fields, onGap));
    if (remember) made[0].remember(this.#options.storage ?? globalThis.sessionStorage);
    const request = fieldsOf(labelled ? made[0].envelope : { type: SUBSCRIBE, extend: all, ...fields });
    const before = names.map((name) => this.#subscriptions.get(name));
    for (const subscription of made) subscription.handle = this.#handling(subscription, handler);
    names.forEach((name, i) => this.#subscriptions.set(name, made[i]));
    try {
      const answer = await this.#request(request, (content) => {
        for (const subscription of made) {
          const position = content?.position ?? content?.positions?.[subscription.queue];
          Object.assign(subscription, { confirmed: true, isStream: Boolean(content?.stream) });
          if (position !== undefined) subscription.moveTo(position);
        }
        const parked = this.#unpark(names.filter((name, i) => this.#subscriptions.get(name) === made[i]));
        if (fields.ack) parked.forEach((delivery) => this.#deliver(delivery));
        return content;
      }, labelled ? PATIENT : REPEATABLE);
      for (const [queue, bindings] of Object.entries(answer?.bindings ?? {})) this.#warnOfBindings(queue, bindings);
    } catch (error) {
      names.forEach((name, i) => {
        if (this.#subscriptions.get(name) !== made[i]) return;
        if (before[i]) this.#subscriptions.set(name, before[i]);
        else this.#subscriptions.delete(name);
      });
      const unwanted = names.filter((name) => !this.#subscriptions.has(name));
      this.#unpark(unwanted);
      const only = this.#labels ? { subscription: fields.subscription ?? "" } : {};
      this.#send({ type: UNSUBSCRIBE, extend: labelled ? all : unwanted, ...only, ref: 0 });
      throw error;
    }
    return {
      get position() {
        return made[0]?.handled;
      },
      unsubscribe: () => (labelled ? this.#unlessInHandler(all, this.#stopReading(made[0])) : this.unsubscribe(all)),
    };
  }

  unsubscribe(queues) {
    const names = [queues].flat();
    const consumes = (name) => this.#parked.has(name) || this.#subscriptions.get(name)?.fields.ack;
    const listened = names.filter((name) => !consumes(name)), consumed = names.filter(consumes);
    for (const [label, subscription] of this.#labels ? this.#subscriptions : []) {
      if (!(subscription.fields.subscription && names.includes(subscription.queue))) continue;
      this.#subscriptions.delete(label);
      this.#dropWaiting(subscription);
    }
    return this.#unlessInHandler(names, Promise.all([this.#stopListening(listened), this.#stopConsuming(consumed)]).then(() => {}));
  }

  async history(queue, options = {}) {
    const deliveries = await this.command("history", { queue, ...given(options, ["keys", "before", "limit"]) });
    return deliveries.map((delivery) => new Message(delivery, null));
  }

  async command(name, args = {}, { readNumber } = {}) {
    const pick = readNumber && ((_, frame) => parseJSON(frame, readNumber).content);
    return this.#request(fieldsOf({ type: COMMAND, extend: name, content: given(args ?? {}) }), pick, NOT_REPEATABLE.includes(name) ? ONCE : REPEATABLE);
  }

  async auth(token) {
    token = trimmed(token);
    if (!this.#ready) this.#options.token = token;
    await this.command("auth", { token });
    this.#options.token = token;
  }

  close() {
    this.#closing ??= this.#finish();
    return stackTrace().includes(this.#mark) ? this.#letGo(this.#closing) : this.#closing;
  }

  // Leaving. Handlers get no longer than the timeout to finish.

  #unlessInHandler(queues, leaving) {
    const trace = stackTrace(), inHandler = queues.some((queue) => trace.includes(`${this.#mark}<${queue}>`));
    return inHandler || !tracesAwaits ? this.#letGo(leaving) : leaving;
  }

  /** What is on its way can be read again, so its handler is called no more. */
  async #stopReading(leaving) {
    const { queue, fields: { subscription } } = leaving;
    this.#subscriptions.delete(subscription);
    this.#dropWaiting(leaving);
    if (this.#ready) await this.#request(fieldsOf({ type: UNSUBSCRIBE, extend: [queue], subscription }));
    if (leaving.running.size) await this.#handlersDone((one) => one === leaving);
  }

  #dropWaiting(subscription) {
    const first = subscription.waiting.splice(0).find((one) => one.id);
    if (first) subscription.position = first.id - 1;
    this.#goOn(subscription);
  }

  async #stopListening(names) {
    if (!names.length) return;
    const leaving = names.map((name) => this.#subscriptions.get(name));
    // What is on its way will not come again, so it is still handled.
    await this.#request(fieldsOf({ type: UNSUBSCRIBE, extend: names }));
    // A subscribe may have followed without waiting for this.
    names.forEach((name, i) => this.#subscriptions.get(name) === leaving[i] && this.#subscriptions.delete(name));
    await this.#handlersDone(({ queue }) => names.includes(queue));
  }

  async #stopConsuming(names) {
    if (!names.length) return;
    for (const name of names) {
      this.#subscriptions.delete(name);
      if (!this.#parked.has(name)) this.#parked.set(name, []);
    }
    // The broker takes back all that is unacked, so it is told last.
    await this.#handlersDone(({ queue }) => names.includes(queue));
    const unwanted = names.filter((name) => !this.#subscriptions.has(name));
    if (!this.#ended) await this.#request(fieldsOf({ type: UNSUBSCRIBE, extend: unwanted }), () => this.#unpark(unwanted));
  }

  #unpark(names) {
    const parked = names.flatMap((name) => this.#parked.get(name) ?? []);
    for (const name of names) this.#parked.delete(name);
    return parked;
  }

  async #handlersDone(isMeant) {
    const deadline = Date.now() + 1000 * this.#options.timeout;
    do await pause(5);
    while (Date.now() < deadline && [...new Set(this.#running.values())].some(isMeant));
  }

  /** A handler cannot wait for its own end, so it goes on, and the leaving is completed behind it. */
  async #letGo(leaving) {
    await within(LET_GO_MS, leaving);
    leaving.catch((error) => this.#ended || this.#report(error));
  }

  async #finish() {
    this.#send({ type: SUBSCRIBE, extend: [], prefetch: 0 });
    const deadline = Date.now() + 1000 * this.#options.timeout;
    do await pause(5);
    while (this.#unanswered.size || (this.#running.size && Date.now() < deadline));
    this.#flush();
    const socket = this.#ready && this.#socket;
    this.#end(new HanMQError("closed", "The client is closed."));
    if (socket) await within(1000 * this.#options.timeout, new Promise((resolve) => (socket.onclose = resolve)));
  }

  // Requests.

  /** `pick` makes the result, and runs before anything that arrived behind the answer. */
  #request(fields, pick, kind = REPEATABLE, timeout = this.#options.timeout) {
    if (this.#ended) throw this.#ended;
    // Leaving a queue is always allowed, or its messages would stay held with no handler.
    if (this.#unanswered.length > MOST_UNANSWERED_LENGTH && !fields.startsWith(`"type":${UNSUBSCRIBE}`)) {
      throw new HanMQError("limit_reached", "64 MiB of requests are unanswered. Await some before sending more.");
    }
    const request = { ref: 0, fields, pick, kind, timeout, sent: this.#ready, madeAt: 0, resolve: null };
    this.#unanswered.add(request);
    this.#queue(request);
    request.madeAt = this.#ready ? this.#tickAt : Date.now();
    return new Promise((resolve) => (request.resolve = resolve));
  }

  #answer(ref, error, content, frame, encoding) {
    const request = this.#unanswered.take(ref);
    if (!request) return;
    const { resolve, pick } = request;
    // Its ref leaves a hole in the numbers that the broker keeps, until that is told which it may forget.
    if ((error || pick !== routedOf || content.duplicate) && ++this.#holes % HOLES_AT_ONCE === 0) {
      this.#send({ type: SUBSCRIBE, extend: [], answered: this.#unanswered.lowest, ref: 0 });
    }
    // Arrays that are garbage already may still point to the request, and would keep all this alive.
    request.fields = request.resolve = null;
    try {
      resolve(error ? Promise.reject(error) : pick ? pick(content, frame, encoding) : content);
    } catch (failure) {
      resolve(Promise.reject(failure));
    }
  }

  #send(envelope) {
    this.#queue({ ref: 0, fields: fieldsOf(envelope) });
  }

  #queue(request) {
    if (!this.#ready) return;
    if (request) this.#outgoing.push(request);
    if (this.#flushing) return;
    this.#flushing = true;
    this.#tickAt = Date.now();
    queueMicrotask(() => this.#flush());
  }

  #flush() {
    const acks = [];
    for (const [queue, ids] of this.#acks) {
      for (let at = 0; at < ids.length; at += MOST_IDS) {
        acks.push({ ref: 0, fields: JSON.stringify({ type: ACK, extend: queue, content: ids.slice(at, at + MOST_IDS) }).slice(1, -1) });
      }
    }
    const requests = acks.concat(this.#outgoing);
    this.#acks.clear();
    this.#outgoing = [];
    this.#flushing = false;
    for (let at = 0; this.#ready && at < requests.length; ) {
      let frame = "";
      do {
        const { fields, ref } = requests[at++];
        frame += (frame ? "},{" : "[{") + fields + (ref ? `,"ref":${ref}` : "");
      } while (at < requests.length && frame.length + requests[at].fields.length < FRAME_LENGTH);
      this.#socket.send(`${frame}}]`);
    }
  }

  // What arrives.

  #receive(envelope, frame) {
    if (envelope.type === PUBLISH) return this.#deliver(envelope);
    const error = envelope.type === ERROR ? new HanMQError(envelope.extend, envelope.content) : null;
    if (envelope.ref === "auth") return error ? this.#tokenFailed(error) : this.#ready || this.#resume();
    if (typeof envelope.ref === "number") {
      for (let at = 0; at < (envelope.count ?? 1); at++) this.#answer(envelope.ref + at, error, envelope.content, frame, envelope.encoding);
      return;
    }
    if (envelope.subscription && !envelope.queue) return this.#passed(envelope, error);
    if (!error) return;
    if (error.code === "too_large" && !envelope.ref && !error.message.includes("max_arguments")) {
      // The frame was not read, so the broker cannot say whose it was: it was the longest request's.
      const { ref } = this.#unanswered.all().reduce((a, b) => (b.fields.length > a.fields.length ? b : a), { fields: "" });
      if (ref) return this.#answer(ref, error);
    }
    if (error.code === "unauthorized" && !this.#options.token) return this.#end(error, true);
    const name = envelope.subscription ?? envelope.queue ?? envelope.ref?.replace(/^queue:/, "");
    error.queue = this.#subscriptions.get(name)?.queue ?? envelope.queue ?? name;
    if (error.code !== "slow_consumer") this.#subscriptions.delete(name);
    this.#report(error);
  }

  /** A listener has come further with no delivery: past what was not for it, or over a gap. */
  #passed({ subscription: name, position, content }, gap) {
    const subscription = this.#subscriptions.get(name);
    if (!subscription) return;
    subscription.position = position ?? content.position;
    this.#inTurn(subscription, gap && Object.assign(gap, { queue: subscription.queue, position }));
  }

  #deliver(delivery) {
    if (this.#parked.size && !delivery.subscription && this.#parked.get(delivery.queue)?.push(delivery)) return;
    const subscription = this.#subscriptions.get(delivery.subscription ?? delivery.queue), acks = subscription?.fields.ack;
    if (!subscription || (this.#closing && acks)) return;
    if (delivery.id > subscription.position) subscription.position = delivery.id;
    this.#inTurn(subscription, new Message(delivery, acks ? this.#settle : null));
  }

  /** A stream's messages and gaps are handled one at a time. Deliveries pause while very many wait. */
  #inTurn(subscription, next) {
    if (!(subscription.isStream && subscription.running.size)) return this.#act(subscription, next);
    if (!next || subscription.waiting.push(next) < MOST_WAITING || this.#crowded.has(subscription)) return;
    this.#crowded.add(subscription);
    this.#sendPrefetch();
  }

  #goOn(subscription) {
    const { waiting, running } = subscription;
    while (waiting.length && !running.size && !this.#closing) this.#act(subscription, waiting.shift());
    if (waiting.length < MOST_WAITING / 2 && this.#crowded.delete(subscription)) this.#sendPrefetch();
  }

  #act(subscription, next) {
    if (next instanceof Message) return subscription.handle(next);
    try {
      const onGap = subscription.onGap ?? this.#options.onGap;
      if (next && onGap) onGap(next);
      else if (next) this.#warn(`${next.message} To act on that, give \`onGap\`.`);
      subscription.save();
    } catch (error) {
      this.#report(error);
    }
  }

  #sendPrefetch() {
    this.#send({ type: SUBSCRIBE, extend: [], batch: true, prefetch: this.#closing || this.#crowded.size ? 0 : this.#options.prefetch });
  }

  #handling(subscription, handler) {
    return named(`${this.#mark}<${subscription.queue}>`, async (message) => {
      try {
        const result = handler(message);
        if (result?.then) {
          this.#running.set(message, subscription);
          subscription.running.add(message);
          await result;
        }
        message.ack();
      } catch (error) {
        message.nack({ error });
        this.#report(error);
      }
      const waited = this.#running.size && this.#running.delete(message) && subscription.running.delete(message);
      subscription.save();
      if (waited) this.#goOn(subscription);
    });
  }

  #settle = ({ queue, id }, nack, reply) => {
    if (reply) this.#queue({ ref: 0, fields: reply });
    if (nack) return this.#send({ type: NACK, extend: queue, content: id, ...nack });
    if (!this.#ready) return;
    if (!this.#acks.has(queue)) this.#acks.set(queue, []);
    this.#acks.get(queue).push(id);
    this.#queue();
  };

  #report(error) {
    (this.#options.onError ?? console.error)(error);
  }

  #warn(text) {
    (this.#options.onWarning ?? console.warn)(text);
  }

  #warnOfBindings(queue, bindings) {
    const mend = `client.command("unbind", ${stringifyJSON({ queue, bindings })})`;
    const others = bindings.map((binding) => stringifyJSON(binding)).join(", ");
    this.#warn(`The queue "${queue}" is also bound to ${others}. If that is not wanted, run ${mend}.`);
  }

  // The connection.

  #connect() {
    const url = new URL(this.#urls[this.#turn++ % this.#urls.length]);
    if (this.#options.name) url.searchParams.set("name", this.#options.name);
    url.searchParams.set("producer", this.#producer);
    const socket = (this.#socket = new this.#options.WebSocket(url.href));
    this.#heardAt = Date.now();
    socket.onopen = () => (this.#options.token ? this.#authenticate(socket) : this.#resume());
    socket.onerror = socket.onclose = (event) => this.#lost(event?.message);
    socket.onmessage = ({ data }) => {
      this.#heardAt = Date.now();
      const parsed = parseJSON(data);
      for (const envelope of Array.isArray(parsed) ? parsed : [parsed]) this.#receive(envelope, data);
    };
  }

  async #authenticate(socket) {
    try {
      const source = this.#options.token;
      const token = trimmed(typeof source === "function" ? await source() : source);
      if (socket !== this.#socket) return;
      socket.send(stringifyJSON({ type: COMMAND, extend: "auth", content: { token }, ref: "auth" }));
      const left = typeof source === "function" && millisecondsLeft(token);
      if (left > 0) this.#renewal = setTimeout(() => this.#authenticate(socket), Math.min(0.6 * left, 2 ** 30));
    } catch (error) {
      if (socket === this.#socket) this.#tokenFailed(error);
      else this.#report(error);
    }
  }

  /** A function may give a better token next time. Until then the last good one keeps the connection. */
  #tokenFailed(error) {
    if (typeof this.#options.token !== "function") return this.#end(error, true);
    clearTimeout(this.#renewal);
    if (this.#ready) this.#renewal = setTimeout(() => this.#authenticate(this.#socket), RENEW_AGAIN_MS);
    else this.#lost(`No valid token. ${errorText(error?.message ?? error)}`);
    this.#report(error);
  }

  #resume() {
    this.#ready = true;
    this.#attempts = 0;
    this.#obstacle = undefined;
    this.#sendPrefetch();
    this.#send({ type: SUBSCRIBE, extend: [], runs: true, ref: 0 }); // apart, as a broker may refuse it
    for (const [name, { envelope, confirmed }] of this.#subscriptions) {
      if (confirmed) this.#send({ ...envelope, ref: `queue:${name}` });
    }
    for (const request of this.#unanswered.all()) {
      request.sent = true;
      this.#queue(request);
    }
    this.#options.onStatus?.("connected");
  }

  #lost(obstacle) {
    if (this.#options.reconnect === false) {
      return this.#end(new HanMQError("unconfirmed", this.#ready ? "The connection was lost before the answer came." : "Cannot reach the broker."));
    }
    const isNews = this.#ready || (this.#turn === this.#urls.length && this.#attempts === this.#turn - 1);
    this.#obstacle = obstacle || this.#obstacle;
    this.#dropSocket();
    for (const { ref, kind, sent } of this.#unanswered.all()) {
      if (kind === ONCE && sent) this.#answer(ref, new HanMQError("unconfirmed", "The connection was lost before the answer came."));
    }
    const backoff = Math.min(2000, 50 * 1.5 ** (this.#attempts++ / this.#urls.length));
    this.#retry = setTimeout(() => this.#connect(), backoff * (0.5 + Math.random() / 2));
    if (isNews) this.#options.onStatus?.("reconnecting");
  }

  #dropSocket() {
    const socket = this.#socket;
    this.#socket = null;
    this.#ready = false;
    this.#outgoing = [];
    this.#acks.clear();
    this.#parked.clear();
    clearTimeout(this.#renewal);
    if (!socket) return;
    socket.onopen = socket.onmessage = socket.onclose = socket.onerror = () => {};
    socket.close(1000);
  }

  #tick() {
    const now = Date.now(), { keepalive } = this.#options;
    for (const request of this.#unanswered.all()) {
      const { timeout, madeAt } = request;
      if (now - madeAt < 1000 * timeout) continue;
      const hosts = this.#urls.map((url) => url.host).join(", ");
      const why = this.#ready ? "" : ` Cannot reach a broker at ${hosts}${this.#obstacle ? `: ${this.#obstacle}` : "."}`;
      const error = new HanMQError("unconfirmed", `No answer came within ${timeout} s.${why}`);
      if (request.kind !== PATIENT || this.#closing) this.#answer(request.ref, error);
      else if (!this.#warnedOfWait) this.#warn(`${error.message} Still trying to subscribe.`);
      this.#warnedOfWait ||= request.kind === PATIENT;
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
    for (const { ref } of this.#unanswered.all()) this.#answer(ref, error);
    if (report) this.#report(error);
    this.#options.onStatus?.("closed");
  }
}

const routedOf = (result) => result.routed;
const detailsOf = ({ routed, duplicate = false }) => ({ routed, duplicate });
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function within(ms, promise) {
  let timer;
  const late = new Promise((resolve) => (timer = setTimeout(resolve, Math.min(ms, 2 ** 30))));
  return Promise.race([promise, late]).finally(() => clearTimeout(timer));
}

// Only the stack trace can tell that a call comes from a handler, so handlers run under a name to look for.

const named = (name, action) => Object.defineProperty(action, "name", { value: name });

function stackTrace() {
  const limit = Error.stackTraceLimit;
  Reflect.set(Error, "stackTraceLimit", 200);
  const { stack } = new Error();
  Reflect.set(Error, "stackTraceLimit", limit);
  return String(stack);
}

// Not every engine's traces show who awaits.
let tracesAwaits = false;
named("HanMQ probing", async () => (tracesAwaits = (await Promise.resolve().then(stackTrace)).includes("HanMQ probing")))();

// What callers give.

/** An option that is undefined counts as left out. */
function namesIn(options) {
  if (kindOf(options) !== "Object") throw badInput(`Options and arguments go in a plain object, not ${describe(options)}.`);
  return Object.keys(options).filter((name) => options[name] !== undefined);
}

function given(options, known) {
  const names = namesIn(options), unknown = known && names.find((name) => !known.includes(name));
  if (unknown) throw badInput(`Unknown option \`${unknown}\`. The options are: ${known.join(", ")}.`);
  return Object.fromEntries(names.map((name) => [name, options[name]]));
}

function publishOptions(options) {
  let text = "";
  for (const name of namesIn(options)) {
    if (NOT_OPTIONS.includes(name)) throw badInput(`\`${name}\` is not an option: the client sets it.`);
    if (name !== "details") text += `,${stringifyJSON(name === "dedupId" ? "dedup_id" : name)}:${stringifyJSON(options[name], name)}`;
  }
  return text;
}

function bodyOf(content) {
  const binary = content instanceof ArrayBuffer || ArrayBuffer.isView(content);
  return binary ? `"${toBase64(content)}","encoding":"base64"` : stringifyJSON(content, "content");
}

function checkedDelay(delay) {
  if (typeof delay === "number" && delay >= 0 && delay <= LONGEST_DELAY) return;
  throw badInput("`delay` must be a number of seconds, from 0 to 100 years.");
}

function trimmed(token) {
  if (typeof token !== "string") throw badInput(`The token must be a string, not ${describe(token)}.`);
  return token.trim();
}

function errorText(error) {
  try {
    return String(error).slice(0, 1000).replace(/\p{Surrogate}/gu, "?");
  } catch {
    return describe(error);
  }
}

const kindOf = (value) => Object.prototype.toString.call(value).slice(8, -1);
const describe = (value) => (value == null || typeof value === "number" ? `${value}` : `a value of type ${value.constructor?.name || kindOf(value)}`);

// JSON. The built-in functions round big integers, and write what JSON cannot hold as null, {} or nothing.

const DEEPEST = 500;
const NEEDS_CARE = /["\\\x00-\x1f\ud800-\udfff]/;

/** A number, exactly as it is written. */
export class Digits {
  constructor(text) {
    if (typeof text !== "string" || !/^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i.test(text)) {
      throw badInput('Digits takes a JSON number in a string, such as "19.90".');
    }
    this.text = text;
    Object.freeze(this);
  }

  toString() {
    return this.text;
  }
}

export const stringifyJSON = (value, name = "value") => write(value, [name]);

/** An envelope without its braces. */
const fieldsOf = (envelope) => Object.entries(envelope).map(([name, value]) => `"${name}":${stringifyJSON(value, name)}`).join(",");

function write(value, path) {
  switch (typeof value) {
    case "string":
      if (!NEEDS_CARE.test(value)) return `"${value}"`;
      if (/\p{Surrogate}/u.test(value)) throw cannotHold(path, "text with half of a surrogate pair");
      return JSON.stringify(value);
    case "number":
      if (!Number.isFinite(value)) break;
      // With an exponent it is read as the float that it is, and not as an exact integer.
      return isBig(value) ? value.toExponential() : Object.is(value, -0) ? "-0" : `${value}`;
    case "boolean":
    case "bigint":
      return `${value}`;
    case "object":
      return value === null ? "null" : writeObject(value, path);
  }
  throw cannotHold(path, describe(value));
}

function writeObject(value, path, converted = false) {
  if (path.length > DEEPEST) throw cannotHold(path.slice(0, 1), `circular, or nested over ${DEEPEST} deep`);
  if (value instanceof Digits) return value.text;
  if (!converted && typeof value.toJSON === "function" && !ArrayBuffer.isView(value)) {
    const json = value.toJSON();
    if (json === null && Number.isNaN(value.valueOf())) throw cannotHold(path, "an invalid date");
    return json && typeof json === "object" ? writeObject(json, path, true) : write(json, path);
  }
  const level = path.length;
  let text = "";
  if (Array.isArray(value)) {
    for (let at = 0; at < value.length; at++) {
      path[level] = at;
      text += (at ? "," : "") + write(value[at], path);
    }
    if (text) path.pop();
    return `[${text}]`;
  }
  const names = Object.keys(value), prototype = Object.getPrototypeOf(value);
  if (prototype !== Object.prototype) {
    if (JSON.isRawJSON?.(value)) return value.rawJSON;
    // Built-in classes, and those with no public field, keep their state where JSON cannot see it.
    if (kindOf(value) !== "Object" || (!names.length && prototype && Object.getPrototypeOf(prototype))) throw cannotHold(path, describe(value));
  }
  for (const name of names) {
    if (value[name] === undefined) continue; // the receiver reads it as undefined too
    path[level] = name;
    text += `${text ? "," : ""}${write(name, path)}:${write(value[name], path)}`;
  }
  if (text) path.pop();
  return `{${text}}`;
}

function cannotHold([name, ...steps], what) {
  const place = name + steps.map((step) => (typeof step === "number" ? `[${step}]` : `.${step}`)).join("");
  return badInput(`\`${place}\` is ${what}, which JSON cannot hold.`);
}

const isBig = (number) => Math.abs(number) > Number.MAX_SAFE_INTEGER;

export function parseJSON(text, readNumber) {
  const value = JSON.parse(text);
  if (!readNumber && !holdsBig(value)) return value;
  // A second reading, with every number in quotes, has the digits at the same places.
  let inString = false;
  const quoted = text.replace(/\\.|"|-?\d[\d.e+-]*/gi, (token) => {
    if (token === '"') inString = !inString;
    return inString || token === '"' ? token : `"${token}"`;
  });
  return withDigits(value, JSON.parse(quoted), readNumber ?? numberOf);
}

function holdsBig(value) {
  if (typeof value !== "object") return typeof value === "number" && isBig(value);
  if (Array.isArray(value)) return value.some(holdsBig);
  for (const name in value) if (holdsBig(value[name])) return true;
  return false;
}

function withDigits(value, digits, readNumber) {
  if (typeof value === "number") return readNumber(digits);
  if (value && typeof value === "object") {
    for (const name of Object.keys(value)) value[name] = withDigits(value[name], digits[name], readNumber);
  }
  return value;
}

function numberOf(text) {
  const number = Number(text);
  // Longer integers are slow to convert, and past what some engines can.
  if (isBig(number) && /^-?\d{1,4300}$/.test(text)) return BigInt(text);
  return Number.isFinite(number) ? number : new Digits(text);
}

// Bytes and tokens.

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
