# Answers a question about the Python language by a deadline. A planner starts a researcher on each part of it, takes
# their answers as they come, and cancels those that are still at work after a minute.
#
#   tellask run examples/research/planner.yaml "How do with, try and finally differ in cleaning up?"
#
# It needs OPENAI_API_KEY, or another model given with --model.
name: planner

models:
  default: {provider: openai, name: gpt-5.4-mini, max_concurrency: 8}

state:
  sources: {reduce: append, scope: run}  # a cancelled researcher adds none

limits: {max_tokens: 500000}

agents:
  main: {kind: sequence, steps: [split, plan, writer]}

  split:
    kind: llm
    instruction: Split this question about Python into at most four narrow questions, each of which stands alone.
    output: "steps:Questions"
    memory: false

  plan: {kind: function, run: "steps:plan", calls: [researcher]}

  researcher:
    kind: llm
    instruction: Answer in a few sentences, from what you find in the reference alone. If it does not say, say so.
    tools: ["steps:search", "steps:read"]
    max_turns: 10

  writer:
    kind: llm
    instruction: Write a short answer for a programmer, from the findings alone. Say which parts are unanswered.
    prompt: |
      Question: {{ task }}

      Findings: {{ input }}
    memory: false
