// Drives the official AG-UI client for the tests in tests/runtime/ag_ui, with one JSON value a line each way.
//
// A command {client, url, threadId, headers, messages, state, parameters} makes one run. It is answered with an
// {event} for each event, and then with {done}. The command {abort: true} drops the run's connection.

import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import { EventSchema } from "@ag-ui/core/schemas";

const agents = new Map();
let running;
let complaints = [];

// The client only warns of an unknown field, a null, or a patch that does not apply.
console.warn = (...words) => complaints.push(words.join(" "));
console.error = () => {};

function say(line) {
  process.stdout.write(`${JSON.stringify(line)}\n`);
}

async function run({ client, url, threadId, headers, messages, state, parameters }) {
  const agent = agents.get(client) ?? new HttpAgent({ url, threadId });
  agents.set(client, agent);
  Object.assign(agent, { url, headers, messages, state });
  running = agent;
  complaints = [];
  const onEvent = ({ event }) => {
    const { error } = EventSchema.safeParse(event);
    if (error) complaints.push(error.message);
    say({ event });
  };
  let error = null;
  try {
    await agent.runAgent(parameters, { onEvent });
  } catch (thrown) {
    error = { status: thrown.status ?? null, message: thrown.message };
  }
  const interrupts = agent.pendingInterrupts;
  say({ done: { messages: agent.messages, state: agent.state, interrupts, error, complaints } });
}

for await (const line of createInterface({ input: process.stdin })) {
  const command = JSON.parse(line);
  if (command.abort) running.abortRun();
  else run(command);
}
