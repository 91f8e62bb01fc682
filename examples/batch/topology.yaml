# Labels a message to a support desk and drafts a reply, under a rate limit and a budget. README.md has the commands.
name: batch
root: main

models:
  default: {provider: openai, name: gpt-5.4-mini, rpm: 600, max_concurrency: 16}

limits: {max_tokens: 100000}

agents:
  main:
    kind: sequence
    steps: [classify, reply]
    result: "{'topic': state.label.topic, 'urgent': state.label.urgent, 'reply': output}"
  classify:
    kind: llm
    instruction: Classify this message to a shop's support desk. It is urgent if waiting a day would do harm.
    prompt: "{{ input.text }}"
    output: "steps:Label"
    max_turns: 3
    save_as: label
  reply:
    kind: llm
    instruction: You work at a shop's support desk. Reply to the customer.
    prompt: "A message about {{ input.topic }}: {{ task.text }}"

  # Only `tellask eval --score judge` runs this agent.
  judge:
    kind: llm
    instruction: Score 1 if the reply answers the message and promises nothing that a clerk cannot know, or else 0.
    prompt: |
      Message: {{ input.input.text }}
      Reply: {{ input.output.reply }}
    output: "steps:Grade"
    max_turns: 3
