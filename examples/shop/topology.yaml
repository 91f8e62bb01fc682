# Orders share one stock for each product, and an order that is not paid in 15 minutes gives its items back.
#
#   tellask tell examples/shop/topology.yaml stock A1 --input-json '{"change": 5}'
#   tellask ask  examples/shop/topology.yaml order 1001 --input-json '{"do": "place", "sku": "A1", "count": 2}'
#   tellask ask  examples/shop/topology.yaml order 1001 --input-json '{"do": "pay"}'
#   tellask serve examples/shop/topology.yaml     # keeps time, so that unpaid orders expire
#
# It needs no model and no key.
name: shop

state:
  left: {reduce: sum, default: 0}

agents:
  stock:      {kind: entity, agent: keep_stock}
  keep_stock: {kind: function, run: "steps:keep_stock"}

  order:       {kind: entity, agent: serve_order, keep: 90d}
  serve_order: {kind: function, run: "steps:serve_order", asks: [stock], tells: [stock, order]}
