# A group chat. Each member is an llm entity that remembers the conversation, and the room gives them the floor in turn.
#
#   tellask ask examples/group_chat/topology.yaml room kitchen "What shall we cook tonight?"
#   tellask ask examples/group_chat/topology.yaml room kitchen "We have no oven."
#
# It needs OPENAI_API_KEY, or another model given with --model.
name: group-chat

models:
  default: {provider: openai, name: gpt-5.4-mini}

agents:
  room:     {kind: entity, agent: moderate}
  moderate: {kind: function, run: "steps:moderate", asks: [member]}

  member: {kind: entity, agent: speak}
  speak:
    kind: llm
    instruction: >-
      You are {{ input.name }} in a group chat. {{ input.character }}
      Answer in one or two sentences, or with the single word PASS if you have nothing to add.
    prompt: "{{ input.news }}"
    memory: {last_turns: 50}
