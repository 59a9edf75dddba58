/** An integer past 2^53 is a `bigint`. `Digits` arrives only for a number too large for either. */
export type Json = string | number | bigint | Digits | boolean | null | Json[] | { [name: string]: Json };

/** A number, exactly as it is written: `new Digits("19.90")`. */
export class Digits {
  private readonly exact: never;
  constructor(text: string);
  readonly text: string;
}

/** JSON as the client writes it. It throws for what JSON cannot hold, calling the value `name`. */
export function stringifyJSON(value: unknown, name?: string): string;
/** JSON as the client reads it, or with `readNumber` making every number from its digits. */
export function parseJSON<Value = Json>(text: string, readNumber?: (digits: string) => unknown): Value;

export type Binding =
  | string
  | { exchange?: string; key?: string; headers?: Record<string, Json>; match?: "all" | "any" };

export interface Options {
  /** A function is called for each connection, before a JWT that it gave expires, and after a refusal. */
  token?: string | (() => string | Promise<string>);
  /** Shown in the broker's list of connections. */
  name?: string;
  /** Seconds that a call may take. Default 30. */
  timeout?: number;
  /** Seconds of silence before the broker is probed; after three times that, it reconnects. Default 20. */
  keepalive?: number;
  /** False ends the client with its connection, so that nothing is ever sent late or again. Default true. */
  reconnect?: boolean;
  /** The most unacked messages, and so the most handlers running at once. Default 100. */
  prefetch?: number;
  /** Errors that belong to no call: a handler's, or the end of a subscription. Default `console.error`. */
  onError?: (error: unknown) => void;
  /** Told of a gap that no `onGap` takes, and of bindings besides those given to `subscribe`. Default `console.warn`. */
  onWarning?: (text: string) => void;
  /** For every subscription that has none of its own. */
  onGap?: (gap: Gap) => void;
  /** Where `remember` keeps positions. Default `sessionStorage`, which is one tab's. */
  storage?: { getItem(name: string): string | null; setItem(name: string, value: string): void };
  /** "reconnecting" is also told when the first attempt fails. */
  onStatus?: (status: "connected" | "reconnecting" | "closed") => void;
  /** A class to use in place of the built-in one, such as that of the package `ws`. */
  WebSocket?: unknown;
}

export interface PublishOptions {
  headers?: Record<string, Json>;
  date?: Json;
  exchange?: string;
  ttl?: number;
  delay?: number;
  /** When it is to be ready, in place of `delay`. */
  at?: Date | string;
  /** A queue takes an id once. */
  dedupId?: string;
  /** A queue hands out one message of a group at a time, in order. */
  group?: string;
}

export interface SubscribeOptions {
  /** Share the queue, acking when the handler returns and nacking if it throws. Default false: listen. */
  ack?: boolean;
  bindings?: Binding[];
  create?: boolean;
  /** Of a stream, only messages whose routing key matches one of these patterns. */
  keys?: string | string[];
  /** Start after this id; 0 is the oldest message kept. Give at most one of `after`, `since` and `last`. */
  after?: number;
  since?: Date | string;
  /** Start with the newest so many that match. */
  last?: number;
  /** Keep the position, and go on from it when the page is loaded again. The start then applies only the first time. */
  remember?: boolean;
  /** Make the queue take its messages from this stream, by `keys` and from the start given. */
  source?: string;
  /** Called, in order with the handler, where messages are missing. */
  onGap?: (gap: Gap) => void;
}

export interface Subscription {
  /** For a listener: every message up to this id has been handled. Give it as `after` to go on from there. */
  readonly position: number | undefined;
  unsubscribe(): Promise<void>;
}

export interface Gap extends HanMQError {
  readonly queue: string;
  /** The subscription goes on behind this id. */
  readonly position: number;
}

export interface Message<Content = Json | Uint8Array> {
  readonly content: Content;
  readonly routingKey: string;
  readonly headers: Record<string, Json>;
  readonly date: Json;
  readonly queue: string;
  readonly id: number;
  readonly attempt: number;
  /** The `sub` of the publisher's JWT. */
  readonly user?: string;
  readonly dedupId?: string;
  readonly group?: string;
  /** Set if it is a request. */
  readonly replyTo?: string;
  /** Have it come back after so many seconds, with no attempt counted. */
  defer(delay: number): void;
  /** Answer a request, and ack it. Any other message is only acked. */
  reply(content?: Json | ArrayBuffer | ArrayBufferView): void;
  /** Only the first ack or nack counts. */
  ack(): void;
  /** Throws if an option is wrong, and the message then stays unsettled. */
  nack(options?: { requeue?: boolean; delay?: number; error?: unknown }): void;
}

export class HanMQError extends Error {
  /** One of the broker's codes, or "unconfirmed" if the outcome is unknown, or "closed". */
  readonly code: string;
  /** The queue whose subscription has ended, if that is the error. */
  readonly queue?: string;
}

/** Connects at once, and reconnects, subscribes again and resends by itself. */
export class HanMQ {
  constructor(url?: string | URL | (string | URL)[], options?: Options);
  /** Resolves, once the message is stored, to the number of queues it entered. */
  publish(content: Json | ArrayBuffer | ArrayBufferView, routingKey: string, options?: PublishOptions): Promise<number>;
  publish(
    content: Json | ArrayBuffer | ArrayBufferView,
    routingKey: string,
    options: PublishOptions & { details: true },
  ): Promise<{ routed: number; duplicate: boolean }>;
  /** Resolves to the reply of the consumer that takes it. It is never sent twice. `timeout` is 30 by default. */
  request<Reply = Json | Uint8Array>(
    content: Json | ArrayBuffer | ArrayBufferView,
    routingKey: string,
    options?: Pick<PublishOptions, "headers" | "exchange" | "group"> & { timeout?: number },
  ): Promise<Reply>;
  /** Removes the message with this id from the queues that the key leads to, and resolves to from how many. */
  cancel(dedupId: string, routingKey: string, options?: Pick<PublishOptions, "headers" | "exchange">): Promise<number>;
  /** Consumes with acks. What the handler returns or throws is the reply to a request. */
  onRequest<Content = Json | Uint8Array>(
    queues: string | string[],
    handler: (message: Message<Content>) => unknown,
    options?: SubscribeOptions,
  ): Promise<Subscription>;
  subscribe<Content = Json | Uint8Array>(
    queues: string | string[],
    handler: (message: Message<Content>) => unknown,
    options?: SubscribeOptions,
  ): Promise<Subscription>;
  /** Ends every subscription to them. Waits for their running handlers, so that their acks count. */
  unsubscribe(queues: string | string[]): Promise<void>;
  /** A stream's newest messages that match, before an id: 100 unless `limit`. They come oldest first. */
  history<Content = Json | Uint8Array>(
    stream: string,
    options?: { keys?: string | string[]; before?: number; limit?: number },
  ): Promise<Message<Content>[]>;
  command<Result = unknown>(
    name: string,
    args?: Record<string, unknown>,
    options?: { readNumber?: (digits: string) => unknown },
  ): Promise<Result>;
  /** Change to another token without reconnecting. */
  auth(token: string): Promise<void>;
  /** Waits for answers and running handlers, sends the acks, and disconnects. */
  close(): Promise<void>;
}
