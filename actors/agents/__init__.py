"""One actor for each kind of agent, all written on the few operations of `BranchActor` and `AgentActor`."""
