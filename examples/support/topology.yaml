# A support desk. Triage hands the customer to a specialist, who keeps the conversation in the session's later runs.
# Each of the customer's messages is one run, and nothing has to stay running between them.
#
#   tellask run examples/support/topology.yaml "I have a question about my bill. My account is C-1." --session chat-1
#   tellask run examples/support/topology.yaml "That is too much. Move me to the basic plan." --session chat-1
#
# The second message goes straight to billing, and a change of plan waits for a person. On a terminal it asks for the
# approval in place. Elsewhere it exits with status 3, and prints how to go on:
#
#   tellask resume examples/support/topology.yaml --session chat-1 --approve ID
#
# It needs OPENAI_API_KEY, or another model given with --model.
name: support
root: triage

models:
  default: {provider: openai, name: gpt-5.4-mini}

state:
  plans: {reduce: merge}  # the plans that were changed, by account

agents:
  triage:
    kind: llm
    instruction: |
      You are the front desk of a file storage service. Hand the customer to the specialist who can help.
      If you cannot tell which, ask one question.
    hands_off_to: [billing, technical]
    memory: {last_turns: 20}  # the conversation enters here, so this holds for the specialists too

  billing:
    kind: llm
    description: Handles plans, prices and bills.
    instruction: |
      You handle plans and bills for a file storage service. Look the account up before you answer, and be brief.
      Change a plan only if the customer asks. If a change is denied, say why, and do not try it again.
      Hand any other subject back to triage.
    tools: ["steps:look_up_account", "steps:change_plan"]
    hands_off_to: [triage]

  technical:
    kind: llm
    description: Handles uploads that fail, and other faults.
    instruction: |
      You solve technical problems for a file storage service. Uploads fail when an account is over its quota,
      so look the account up first. Be brief. Hand any other subject back to triage.
    tools: ["steps:look_up_account"]
    hands_off_to: [triage]
