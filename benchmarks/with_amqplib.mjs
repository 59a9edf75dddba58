// amqplib as a role: node with_amqplib.mjs produce|consume URL COUNT SIZE
import { once } from "node:events";
import { createRequire } from "node:module";

const amqp = createRequire(import.meta.url)("../.tools/node/node_modules/amqplib");
const [role, url, count, size] = process.argv.slice(2);
const connection = await amqp.connect(url, { noDelay: true });
const channel = await connection.createConfirmChannel();
const WINDOW = 5000;

let left = Number(count), unsent = left, finish;
const finished = new Promise((resolve) => (finish = resolve));
await channel.assertQueue("bench", { durable: true });
if (role === "consume") {
  await channel.prefetch(2000);
  await channel.consume("bench", (message) => {
    if (--left % 200 === 0) channel.ack(message, true);
    if (!left) finish();
  });
}
console.log("ready");
await once(process.stdin, "data");

const content = Buffer.alloc(Number(size), "x");
function send() {
  if (unsent-- > 0) channel.sendToQueue("bench", content, { persistent: true }, confirmed);
}
function confirmed(error) {
  if (error) throw error;
  --left ? send() : finish();
}
if (role === "produce") for (let sent = 0; sent < WINDOW; sent++) send();
await finished;
await channel.close();
await connection.close();
