name: bench
root: add
agents:
  counter: {kind: entity, agent: add}
  add:     {kind: function, run: "counter_tellask:add"}
