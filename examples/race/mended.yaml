# racy.yaml with its race mended: each agent keeps its own region.
name: invoices
agents:
  main: {kind: map, agent: invoice, over: "['north', 'south', 'west']"}
  invoice: {kind: function, run: "steps:invoice"}
