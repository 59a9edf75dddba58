// The JavaScript client as a role: node with_node.mjs CLIENT produce|consume|replay URL COUNT SIZE
import { once } from "node:events";

const [source, role, url, count, size] = process.argv.slice(2);
const { HanMQ } = await import(source);
const client = new HanMQ(url, { prefetch: 10_000 });
const WINDOW = 5000;

let left = Number(count), finish;
const finished = new Promise((resolve) => (finish = resolve));
await client.subscribe(role === "consume" ? "bench.#" : [], () => void (--left || finish()), { ack: true });
console.log("ready");
await once(process.stdin, "data");

if (role === "produce") {
  const content = "x".repeat(size);
  const sender = async () => {
    while (left-- > 0) await client.publish(content, `bench.key.${left & 63}`);
  };
  await Promise.all(Array.from({ length: WINDOW }, sender));
} else {
  if (role === "replay") await client.subscribe("events", () => void (--left || finish()), { after: 0 });
  await finished;
}
await client.close();
