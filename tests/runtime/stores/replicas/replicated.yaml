name: replicated
agents:
  main: {kind: function, run: "replicated:work"}
