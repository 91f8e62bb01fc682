# A support agent for several shops. app.py serves it.
name: support

models:
  default: {provider: openai, name: gpt-5.4-mini}

agents:
  support:
    kind: llm
    instruction: You help a shop's staff with its orders. Answer in one or two sentences.
    tools: ["steps:list_orders", "steps:cancel_order"]
