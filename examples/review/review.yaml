# Reviews the licenses of installed Python packages, with one agent for each package.
#
#   export OPENAI_API_KEY=...
#   tellask run examples/review/review.yaml "click pyyaml aiohttp"
#
# With another provider, or with a server of your own that speaks any of the three protocols:
#
#   tellask run examples/review/review.yaml "click pyyaml" --model anthropic/claude-haiku-4-5
#   tellask run examples/review/review.yaml "click pyyaml" --model openai/local --base-url http://127.0.0.1:8080
#   tellask run examples/review/review.yaml "click pyyaml" --model openai/local --base-url http://127.0.0.1:8080/v1/responses
#   tellask run examples/review/review.yaml "click pyyaml" --model anthropic/local --base-url http://127.0.0.1:8080
#
# The params suit a small model. One that reasons unasked needs far more tokens, and may refuse a temperature.
name: review
models:
  default:
    provider: openai
    name: gpt-5.4-mini
    max_concurrency: 8
    params: {temperature: 0, max_tokens: 60}
state:
  licenses: {reduce: merge, scope: run}   # what the tool found
  verdicts: {reduce: append, scope: run}  # what the agents made of it, in the order of the packages
agents:
  main: {kind: sequence, steps: [packages, each, report]}
  packages: {kind: function, run: "steps:packages"}
  each: {kind: map, agent: review}
  review:
    kind: llm
    instruction: >-
      You review licenses. Never guess: use the function get_license.
      Then say in one sentence whether the license allows commercial use.
    prompt: Call the get_license function with the package "{{ input }}".
    tools: ["steps:get_license"]
    max_turns: 4
    result: "{'package': input, 'verdict': output}"
    save_as: verdicts
  report: {kind: function, run: "steps:report"}
