# A support agent that can refund an order. Above 100.00 the refund waits for a person, for as long as that takes.
#
#   tellask run examples/refund/topology.yaml "Order A-1002 arrived broken." --session ticket-1
#
# On a terminal it asks for the approval in place. Elsewhere it exits with status 3, and prints how to go on:
#
#   tellask resume examples/refund/topology.yaml --session ticket-1 --approve ID
#
# It needs OPENAI_API_KEY, or another model given with --model.
name: refund

models:
  default: {provider: openai, name: gpt-5.4-mini}

agents:
  support:
    kind: llm
    instruction: |
      You handle refunds for a shop. Look the order up first. Refund it if it arrived damaged or never arrived.
      Then tell the customer what happened, in one or two sentences. If a refund is denied, do not try it again.
    tools: ["steps:look_up_order", "steps:refund"]
    max_turns: 6
