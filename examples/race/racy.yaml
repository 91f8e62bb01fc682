# A race of the user's own making: the agents share a module's variable across an await.
#
#     tellask simulate examples/race/racy.yaml --seeds 20        finds it, and names the seed
#     tellask simulate examples/race/mended.yaml --seeds 1000    passes
name: racy-invoices
agents:
  main: {kind: map, agent: invoice, over: "['north', 'south', 'west']"}
  invoice: {kind: function, run: "steps:racy_invoice"}
