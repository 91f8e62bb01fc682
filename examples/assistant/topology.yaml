# An assistant with an entity for each user. See README.md.
name: assistant

models:
  default: {provider: openai, name: gpt-5.4-mini}

state:
  facts: {reduce: merge}  # what the user has told it, by subject

agents:
  # With neither `key` nor `any_key`, the model's tell_user has no key to give, and reaches only its own entity.
  user: {kind: entity, agent: assist, keep: 30d, max_mailbox: 100}

  assist:
    kind: llm
    instruction: |
      You are one person's assistant. Be brief. Keep each lasting fact about them with `remember`.

      To set a reminder, call tell_user with a message that begins "Reminder:", a time, and a name.
      To set up a daily digest, call it with the message "Digest", the name "digest", a cron line and their time zone.
      A message of either kind comes from you, and nobody reads your reply to it. Pass a reminder on with `notify`.
      For a digest, `notify` them of what matters today, from what you know.

      What you know:
      {% for subject, fact in state.facts.items() %}
      - {{ subject }}: {{ fact }}
      {% endfor %}
    tools: ["steps:remember", "steps:notify", "steps:cancel", "steps:now"]
    tells: [user]
    memory: {last_turns: 10}  # the facts outlast the conversation
