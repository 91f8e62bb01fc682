# A market of 1,000 traders over 50 ticks. Each trader is an entity with its own cash and shares. At each tick, all
# hear the price and their last fill, and answer with an order. Their orders then move the price.
#
#   tellask run examples/market/topology.yaml --input-json '{"traders": 1000, "ticks": 50}'
#
# It needs no model and no key. Kill it and resume it: no trader hears a tick twice.
name: market

root: exchange
agents:
  exchange: {kind: function, run: "steps:exchange", asks: [trader]}
  trader:   {kind: entity, agent: trade}
  trade:    {kind: function, run: "steps:trade"}
