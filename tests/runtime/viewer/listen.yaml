name: listen
agents:
  main: {kind: function, run: "viewed:listen"}
