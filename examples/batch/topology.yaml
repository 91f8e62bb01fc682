# Classifies each row of a CSV file with the columns `id` and `text`, under a rate limit and a budget.
#
#   tellask run examples/batch/topology.yaml --input-file examples/batch/tickets.csv --session batch-1
#
# A spent budget pauses the run. Raise `max_tokens` and resume it: no finished row is asked again.
# Add --retry-failed to give the rows that failed another try.
#
#   tellask resume examples/batch/topology.yaml --session batch-1
#
# It needs OPENAI_API_KEY, or another model given with --model.
name: batch

models:
  default: {provider: openai, name: gpt-5.4-mini, rpm: 600, max_concurrency: 16}

limits: {max_tokens: 100000}

agents:
  main: {kind: sequence, steps: [each, summary]}
  # With `settled`, a row that fails does not stop the others.
  each: {kind: map, agent: classify, join: settled, max_concurrency: 16}
  classify:
    kind: llm
    instruction: Classify this message to a shop's support desk. It is urgent if waiting a day would do harm.
    prompt: "{{ input.text }}"
    output: "steps:Label"
    max_turns: 3
  summary: {kind: function, run: "steps:summarise"}
