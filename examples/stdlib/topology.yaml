# Surveys the Python files of a folder, by default the standard library. It needs no model.
#
#   tellask run examples/stdlib/topology.yaml [FOLDER]
name: stdlib

# Each file's branch contributes to these keys, and the join folds the contributions in the order of the files.
# `scope: run` makes the session's next run count from nothing.
state:
  totals:     {reduce: "steps:add_counts", default: {}, scope: run}
  imports:    {reduce: "steps:add_counts", default: {}, scope: run}
  largest:    {reduce: "steps:keep_highest", default: [], scope: run}
  complex:    {reduce: "steps:keep_highest", default: [], scope: run}
  unreadable: {reduce: append, default: [], scope: run}

agents:
  main:    {kind: sequence, steps: [files, each, report]}
  files:   {kind: function, run: "steps:list_files"}
  each:    {kind: map, agent: analyse, max_concurrency: 32, collect: false}
  analyse: {kind: function, run: "steps:analyse"}
  report:  {kind: function, run: "steps:report"}
