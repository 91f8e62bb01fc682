# Answers a question about the Python language, from the reference that comes with Python. A lead splits the question
# among researchers, who work in parallel. A writer then revises an answer until a critic accepts it.
#
#   tellask run examples/research/topology.yaml "How do with, try and finally differ in cleaning up?"
#   tellask log    # who asked whom, and what each one read
#
# It needs OPENAI_API_KEY, or another model given with --model.
name: research

models:
  default: {provider: openai, name: gpt-5.4-mini, max_concurrency: 8}

state:
  sources: {reduce: append, scope: run}  # the topics that were read, in the order of the calls
  notes: {scope: run}
  draft: {scope: run}

limits: {max_tokens: 500000}  # the lead chooses how wide to go, so the budget is what bounds it

agents:
  main: {kind: sequence, steps: [lead, revise, report]}

  lead:
    kind: llm
    instruction: |
      You lead research on a question about Python. Split it into at most four parts, and ask a researcher about each,
      all in one turn. Ask again only to fill a gap. Then give their findings as notes, with the topics they cite.
    calls: [researcher]
    max_turns: 5
    save_as: notes

  researcher:
    kind: llm
    description: Answers one narrow question from the Python language reference.
    instruction: |
      Search the reference, and read what looks relevant. Answer in a few sentences, from what you read alone,
      and name the topics. If the reference does not say, say so.
    tools: ["steps:search", "steps:read"]
    max_turns: 10

  revise: {kind: loop, body: attempt, until: output.accepted, max_rounds: 3}
  attempt: {kind: sequence, steps: [writer, critic]}

  # The writer remembers its earlier drafts, so a later round only has to bring the critic's feedback.
  writer:
    kind: llm
    instruction: You write a short answer for a programmer, from the notes alone. Give only the answer.
    prompt: |
      {% if round == 1 -%}
      Question: {{ task }}

      Notes: {{ state.notes }}
      {%- else -%}
      Revise your answer: {{ input.feedback }}
      {%- endif %}
    save_as: draft

  critic:
    kind: llm
    instruction: Accept a draft if it answers the question, and the notes support each of its claims.
    prompt: |
      Question: {{ task }}

      Notes: {{ state.notes }}

      Draft: {{ input }}
    output: "steps:Review"
    memory: false  # each draft is judged afresh

  report: {kind: function, run: "steps:report"}
