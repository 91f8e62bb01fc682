name: work
agents:
  main: {kind: function, run: "served:work"}
