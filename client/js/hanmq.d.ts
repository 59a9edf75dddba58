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
  /** The most unacked messages, and so the most handlers running at once. Default 100. */
  prefetch?: number;
  /** Errors that belong to no call: a handler's, or the end of a subscription. Default `console.error`. */
  onError?: (error: unknown) => void;
  /** Told when a queue has bindings besides those given to `subscribe`. Default `console.warn`. */
  onWarning?: (text: string) => void;
  onStatus?: (status: "connected" | "reconnecting" | "closed") => void;
  /** For Node.js before 22: the class from the package `ws`. */
  WebSocket?: unknown;
}

export interface PublishOptions {
  headers?: Record<string, Json>;
  date?: Json;
  exchange?: string;
  ttl?: number;
  delay?: number;
}

export interface SubscribeOptions {
  /** Share the queue, acking when the handler returns and nacking if it throws. Default false: listen. */
  ack?: boolean;
  bindings?: Binding[];
  create?: boolean;
}

export interface Message<Content = Json | Uint8Array> {
  readonly content: Content;
  readonly routingKey: string;
  readonly headers: Record<string, Json>;
  readonly date: Json;
  readonly queue: string;
  readonly id: number;
  readonly attempt: number;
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
  subscribe<Content = Json | Uint8Array>(
    queues: string | string[],
    handler: (message: Message<Content>) => unknown,
    options?: SubscribeOptions,
  ): Promise<void>;
  /** Waits for the queues' running handlers, so that their acks count. */
  unsubscribe(queues: string | string[]): Promise<void>;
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
