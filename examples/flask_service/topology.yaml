# An editor that publishes a notice once a person has approved its wording. app.py serves it.
name: notices

models:
  default: {provider: openai, name: gpt-5.4-mini}

agents:
  editor:
    kind: llm
    instruction: Turn the request into a notice of one sentence, publish it, and say what happened.
    tools: ["steps:publish"]
