// amqplib on its default settings: confirms, a topic exchange, a requeue, and a direct reply.
import assert from "node:assert/strict";
import { createRequire } from "node:module";

const amqp = createRequire(import.meta.url)("../../../.tools/node/node_modules/amqplib");
const connection = await amqp.connect(process.env.AMQP_URL);
const channel = await connection.createConfirmChannel();
const { queue } = await channel.assertQueue("", { exclusive: true });
await channel.assertExchange("logs", "topic");
await channel.bindQueue(queue, "logs", "*.error");
await channel.prefetch(1);
await channel.consume(queue, (message) => {
  if (!message.fields.redelivered) return channel.nack(message);
  channel.sendToQueue(message.properties.replyTo, message.content, { headers: message.properties.headers });
  channel.ack(message);
});

let answer;
const answered = new Promise((resolve) => (answer = resolve));
await channel.consume("amq.rabbitmq.reply-to", answer, { noAck: true });
const content = Buffer.alloc(300_000, "é"), headers = { nested: { list: [1, 2.5, "x"] } };
channel.publish("logs", "disk.error", content, { replyTo: "amq.rabbitmq.reply-to", headers, persistent: true });
const reply = await answered;
await channel.waitForConfirms();
assert.deepEqual([reply.content, reply.properties.headers], [content, headers]);
await connection.close();
